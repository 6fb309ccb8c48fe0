//! `get`.

use std::io::{self, Write};
use std::time::Duration;

use clap::Args;
use ebbtide::internal::parse_duration;

use super::options::Target;
use crate::failure::Failure;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    name: String,
    /// How long to wait for the name to appear
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "0")]
    timeout: Duration,
}

pub(super) fn get(Options { target, name, timeout }: Options) -> Result<(), Failure> {
    let store = target.connect()?;
    let object = store.lookup(&name, timeout)?.ok_or(Failure::NoSuchName(name))?;
    Ok(io::stdout().write_all(&store.get(&object)?)?)
}
