//! `explain`: where this machine's memory is, and how to get it back.

use std::io::{self, Write};

use clap::Args;

use crate::failure::Failure;
use crate::output::print_json;
use crate::survey::Survey;
use crate::views;

#[derive(Args)]
pub(crate) struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn explain(Options { json }: Options) -> Result<(), Failure> {
    let survey = Survey::take()?;
    if json {
        return print_json(&views::json::memory(&survey));
    }
    Ok(writeln!(io::stdout(), "{}", views::text::explanation(&survey).join("\n"))?)
}
