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
use crate::{Failure, notice};

pub(crate) fn run(
    settings: &Settings,
    http: Option<Endpoint>,
    command: &[OsString],
    launcher: &Launcher,
) -> Result<(), Failure> {
    let (program, arguments) =
        command.split_first().ok_or(Failure::BadInput("no command given".into()))?;
    let job = Job::new(settings.config())?;
    match Job::chosen_address() {
        Some(address) if settings.are_given() => {
            return Err(Failure::BadInput(format!(
                "--limit and --retain are for a private store, but {SOCKET_VARIABLE} names the one at \
                 {address}. Unset it, or drop the flags."
            )));
        }
        Some(_) => {}
        None => drop(job.connect(launcher, Patience::of(Duration::ZERO))?),
    }
    if let Some(endpoint) = http {
        dashboard::serve_job(&endpoint, Job::chosen_address().unwrap_or_else(|| job.address()))?;
    }
    let watcher = job.address().to_string().replace('@', "") + "-run";
    // The notice is a courtesy, and no reason to hold the program back.
    let _ = notice::watch_for_attachment(&watcher);
    let source = Command::new(program)
        .args(arguments)
        .env(JOB_VARIABLE, job.to_string())
        .env(RUN_VARIABLE, &watcher)
        .exec();
    report_attachment(watcher.as_bytes());
    Err(Failure::Exec { program: program.clone(), source })
}
