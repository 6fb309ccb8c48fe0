//! `trim`.

use std::io::{self, Write};

use clap::Args;
use ebbtide::Size;
use serde_json::json;

use super::options::Target;
use crate::failure::Failure;
use crate::output::print_json;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn trim(Options { target, json }: Options) -> Result<(), Failure> {
    let mut store = target.administer()?;
    let before = store.stats()?.backed_bytes;
    store.trim()?;
    let after = store.stats()?.backed_bytes;
    let returned = before.saturating_sub(after);
    if json {
        return print_json(&json!({ "returned_bytes": returned, "backed_bytes": after }));
    }
    Ok(writeln!(io::stdout(), "returned {}; the store now holds {}", Size(returned), Size(after))?)
}
