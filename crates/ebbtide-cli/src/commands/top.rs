//! `top`: `explain`, live, with each store's processes and objects.

use std::io::{self, IsTerminal, Write};

use clap::Args;

use crate::failure::Failure;
use crate::output::print_json;
use crate::survey::monitor::{Monitor, Selection};
use crate::views::text::Page;
use crate::views::web::{self, Endpoint};
use crate::views::{self, terminal};

#[derive(Args)]
pub(crate) struct Options {
    /// Print JSON, once
    #[arg(long, conflicts_with = "http")]
    json: bool,
    /// Serve a dashboard and /metrics instead, at a port on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDR")]
    http: Option<Endpoint>,
}

pub(super) fn top(Options { json, http }: Options) -> Result<(), Failure> {
    if let Some(endpoint) = http {
        return web::serve_everything(&endpoint);
    }
    let mut monitor = Monitor::start(Selection::Everything)?;
    monitor.update_all();
    if json {
        let mut report = views::json::memory(&monitor.survey);
        report["stores"] = views::json::stores(&monitor.survey);
        report["loaders"] = serde_json::json!(monitor.survey.loaders.known);
        return print_json(&report);
    }
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        let pages =
            Page::ALL.map(|page| page.lines(&monitor.survey, monitor.census_age()).join("\n"));
        return Ok(writeln!(io::stdout(), "{}", pages.join("\n\n"))?);
    }
    Ok(terminal::watch(&mut monitor)?)
}
