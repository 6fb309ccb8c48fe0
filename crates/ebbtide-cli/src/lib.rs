//! The `ebbtide` command, shared by the binary and the Python package.

mod arguments;
mod dashboard;
mod doctor;
mod explain;
mod k8s;
mod monitor;
mod objects;
mod report;
mod run;
mod serve;
mod summary;
mod survey;
mod text;
mod top;
mod watcher;

use std::ffi::OsString;
use std::io::{self, Write};

use arguments::{Arguments, Command};
use clap::Parser;
use ebbtide::internal::Launcher;

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Store(#[from] ebbtide::Error),
    #[error("cannot write the output: {0}")]
    Output(#[from] io::Error),
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Unwritable(String),
    #[error("the store has no object named {0:?}. `ebbtide ls` lists them.")]
    NoSuchName(String),
    /// The report has already said what they are.
    #[error("there are findings")]
    Findings,
    #[error("cannot run {program:?}: {source}")]
    Exec { program: OsString, source: io::Error },
}

impl Failure {
    fn status(&self) -> u8 {
        match self {
            Self::BadInput(_) | Self::Store(ebbtide::Error::InvalidInput(_)) => 2,
            // As a shell reports them.
            Self::Exec { source, .. } if source.kind() == io::ErrorKind::NotFound => 127,
            Self::Exec { .. } => 126,
            _ => 1,
        }
    }
}

/// Runs a command line, program name included, and returns its exit status.
#[doc(hidden)]
pub fn main(command_line: impl IntoIterator<Item = OsString>, launcher: &Launcher) -> u8 {
    let command = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments.command,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    match execute(command, launcher).and_then(|()| Ok(io::stdout().flush()?)) {
        Ok(()) => 0,
        // The reader, such as `head`, has seen enough.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => 0,
        Err(Failure::Findings) => 1,
        Err(failure) => {
            say(&failure);
            failure.status()
        }
    }
}

fn execute(command: Command, launcher: &Launcher) -> Result<(), Failure> {
    match command {
        Command::Run { settings, http, summary, pin, command } => {
            run::run(&settings, http, summary, pin, &command, launcher)
        }
        Command::Serve(options) => serve::serve(&options),
        Command::Stats { target, json } => report::stats(&target, json),
        Command::Ls { target, json } => report::list(&target, json),
        Command::Put { target, name, file, ttl, timeout } => {
            objects::put(&target, &name, &file, ttl, timeout)
        }
        Command::Get { target, name, timeout } => objects::get(&target, &name, timeout),
        Command::Rm { target, names } => objects::remove(&target, &names),
        Command::Trim { target, json } => report::trim(&target, json),
        Command::Explain { json } => explain::explain(json),
        Command::Top { json, http } => top::top(json, http),
        Command::Doctor { json } => doctor::doctor(json, launcher),
        Command::K8s(command) => k8s::execute(command),
        // The Python package's own entry point takes it before it gets here.
        Command::Ray { .. } => Err(Failure::BadInput(
            "`ebbtide ray` comes with the Python package: pip install 'ebbtide[ray]'".into(),
        )),
        Command::Keeper => Ok(ebbtide::internal::become_private_keeper()?),
    }
}

/// One write, and no panic if standard error is closed.
fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("ebbtide: {message}\n").as_bytes());
}
