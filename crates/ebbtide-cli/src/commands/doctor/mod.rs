//! `doctor`: will a loader work here?

mod checks;
mod fixes;

use std::io::{self, Write};

use checks::{Check, Status};
use clap::Args;
use ebbtide::internal::Launcher;
use fixes::Fix;
use serde_json::{Map, Value, json};

use crate::failure::Failure;
use crate::output::print_json;

const STILL_NEEDS_SHM: &str = "\
Under `ebbtide run`, batches do not pass through /dev/shm. These still do: NCCL, direct use of
multiprocessing.shared_memory, and semaphores, which every loader has. Under
`ebbtide run --shm`, /dev/shm has no size limit for them, and need not exist.";

#[derive(Args)]
pub(crate) struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(super) fn doctor(Options { json }: Options, launcher: &Launcher) -> Result<(), Failure> {
    let checks = checks::run_all(launcher);
    let worst = checks.iter().map(|check| check.status).max().unwrap_or(Status::Ok);
    let fixes: Vec<_> = checks.iter().filter_map(|check| check.fix).collect();
    if json {
        let check = |check: &Check| json!({ "name": check.name, "status": check.status.name(), "detail": check.detail });
        let recipes = Fix::recipes(&fixes).into_iter();
        print_json(&json!({
            "checks": Value::from_iter(checks.iter().map(check)),
            "fixes": Map::from_iter(recipes.map(|recipe| (recipe.key.into(), recipe.text.into()))),
        }))?;
    } else {
        print_text(&checks, worst, &fixes)?;
    }
    if worst >= Status::Warn { Err(Failure::Findings) } else { Ok(()) }
}

fn print_text(checks: &[Check], worst: Status, fixes: &[Fix]) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for check in checks {
        writeln!(out, "{:<6}{:<13}{}", check.status.name(), check.name, check.detail)?;
    }
    let verdict = match worst {
        Status::Ok | Status::Note => "A loader will work here.",
        Status::Warn => "A loader can work here under `ebbtide run`, but mind the warnings.",
        Status::Fail => "A loader will not work here, or not through ebbtide.",
    };
    writeln!(out, "\n{verdict}\n{STILL_NEEDS_SHM}")?;
    for recipe in Fix::recipes(fixes) {
        writeln!(out, "\n{}:", recipe.title)?;
        recipe.text.lines().try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    out.flush()
}
