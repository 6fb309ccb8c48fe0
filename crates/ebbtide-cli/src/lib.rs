//! The `ebbtide` command, shared by the binary and the Python package.
//!
//! `commands` has one verb in each file. They show things through `views`, which draw on `survey`.

mod commands;
mod failure;
mod output;
mod preload;
mod survey;
mod views;
mod wording;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::Parser;
use clap::error::{ContextKind, ContextValue};
use commands::Arguments;
use ebbtide::internal::Launcher;
use failure::Failure;
use output::say;
use wording::echoed;

/// Runs a command line, program name included, and returns its exit status.
#[doc(hidden)]
pub fn main(command_line: impl IntoIterator<Item = OsString>, launcher: &Launcher) -> u8 {
    ebbtide::init_logging();
    let command = match Arguments::try_parse_from(command_line) {
        Ok(arguments) => arguments.command,
        Err(mut usage) => {
            shorten(&mut usage);
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    match command.execute(launcher).and_then(|()| Ok(io::stdout().flush()?)) {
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

/// clap repeats a bad argument whole, and as it is.
fn shorten(usage: &mut clap::Error) {
    use ContextKind::{InvalidArg, InvalidSubcommand, InvalidValue, Suggested};
    for kind in [InvalidArg, InvalidSubcommand, InvalidValue] {
        if let Some(ContextValue::String(given)) = usage.get(kind)
            && echoed(given) != *given
        {
            usage.insert(kind, ContextValue::String(echoed(given)));
            usage.remove(Suggested);
        }
    }
}
