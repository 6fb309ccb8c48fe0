//! `rm`.

use clap::Args;
use ebbtide::internal::check_name;

use super::options::Target;
use crate::failure::Failure;
use crate::output::say;

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    target: Target,
    #[arg(required = true)]
    names: Vec<String>,
}

pub(super) fn rm(Options { target, names }: Options) -> Result<(), Failure> {
    names.iter().try_for_each(|name| check_name(name))?;
    let mut store = target.administer()?;
    let mut last_missing = None;
    for name in names {
        if !store.delete(&name)? {
            last_missing.replace(Failure::NoSuchName(name)).inspect(|failure| say(failure));
        }
    }
    last_missing.map_or(Ok(()), Err)
}
