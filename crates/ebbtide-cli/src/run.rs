//! `run`: start the store, set the environment, and become the program.
//!
//! With no process in between, the program has the terminal, the signals and the exit status
//! exactly as if it had been started directly.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use ebbtide::internal::{
    JOB_VARIABLE, Job, Launcher, Patience, RUN_VARIABLE, SOCKET_VARIABLE, report_attachment,
};

use crate::arguments::Settings;
use crate::dashboard::{self, Endpoint};
use crate::summary::{SUMMARY_VARIABLE, Summary};
use crate::{Failure, watcher};

const PIN_VARIABLE: &str = "EBBTIDE_PIN";
const PIN_LIMIT_VARIABLE: &str = "EBBTIDE_PIN_LIMIT";

pub(crate) fn run(
    settings: &Settings,
    http: Option<Endpoint>,
    wants_summary: bool,
    wants_pinning: bool,
    command: &[OsString],
    launcher: &Launcher,
) -> Result<(), Failure> {
    let (program, arguments) =
        command.split_first().ok_or(Failure::BadInput("no command given".into()))?;
    let pin_limit = std::env::var_os(PIN_LIMIT_VARIABLE).filter(|text| !text.is_empty());
    if let Some(text) = pin_limit.filter(|_| wants_pinning) {
        let limit = text.to_string_lossy().parse::<ebbtide::Size>();
        limit.map_err(|error| Failure::BadInput(format!("{PIN_LIMIT_VARIABLE}: {error}")))?;
    }
    let job = Job::new(settings.config())?;
    let own_store = match Job::chosen_address() {
        Some(address) if settings.are_given() => {
            return Err(Failure::BadInput(format!(
                "--limit, --retain and --spill-dir are for a private store, but {SOCKET_VARIABLE} \
                 names the one at {address}. Unset it, or drop the flags."
            )));
        }
        Some(_) => None,
        None => job.connect(launcher, Patience::of(Duration::ZERO)).map(|_| Some(job.clone()))?,
    };
    if let Some(endpoint) = http {
        dashboard::serve_job(&endpoint, Job::chosen_address().unwrap_or_else(|| job.address()))?;
    }
    let watcher = job.address().to_string().replace('@', "") + "-run";
    // It is a courtesy, and no reason to hold the program back.
    let _ = watcher::watch(&watcher, wants_summary.then(|| Summary::new(own_store)));
    let mut command = Command::new(program);
    command.args(arguments).env(JOB_VARIABLE, job.to_string()).env(RUN_VARIABLE, &watcher);
    if wants_summary {
        command.env(SUMMARY_VARIABLE, std::process::id().to_string());
    } else {
        command.env_remove(SUMMARY_VARIABLE);
    }
    if wants_pinning {
        command.env(PIN_VARIABLE, "1");
    } else {
        command.env_remove(PIN_VARIABLE);
    }
    let source = command.exec();
    report_attachment(watcher.as_bytes());
    Err(Failure::Exec { program: program.clone(), source })
}
