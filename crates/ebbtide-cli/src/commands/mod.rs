//! The command line. Each verb has a file, with its options.

mod cautions;
mod doctor;
mod explain;
mod get;
mod k8s;
mod ls;
mod options;
mod put;
mod rm;
mod run;
mod serve;
mod stats;
mod top;
mod trim;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{CommandFactory, Parser, Subcommand};
use ebbtide::internal::Launcher;

use crate::failure::Failure;

/// A shared-memory object store for multi-process data pipelines.
#[derive(Parser)]
#[command(name = "ebbtide", bin_name = "ebbtide", version)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Run an unmodified program on a private store, or on EBBTIDE_SOCKET
    Run(run::Options),
    /// Keep a store that outlives its jobs, until SIGTERM or Ctrl-C
    Serve(serve::Options),
    /// Show where a store's memory is
    Stats(options::Query),
    /// List the named objects
    Ls(options::Query),
    /// Store a file's bytes under a name
    Put(put::Options),
    /// Write a named object's bytes to standard output
    Get(get::Options),
    /// Delete names; views of their objects stay valid
    Rm(rm::Options),
    /// Give warm memory back to the system now
    Trim(options::Query),
    /// Show where this machine's memory is, and how to get it back
    Explain(explain::Options),
    /// Watch memory and stores live, in the terminal or in a browser
    Top(top::Options),
    /// Check whether a loader will work here, and print the fix if not
    Doctor(doctor::Options),
    /// Give Kubernetes workloads a usable /dev/shm
    #[command(subcommand)]
    K8s(k8s::Command),
    /// Work with a Ray cluster; see `ebbtide ray --help`
    #[command(disable_help_flag = true)]
    Ray {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Print a script that lets a shell complete this command's words
    Completions { shell: clap_complete::Shell },
    /// How the libraries start a private store
    #[command(hide = true)]
    Keeper,
}

impl Command {
    pub(crate) fn execute(self, launcher: &Launcher) -> Result<(), Failure> {
        match self {
            Self::Run(options) => run::run(&options, launcher),
            Self::Serve(options) => serve::serve(&options),
            Self::Stats(options) => stats::stats(options),
            Self::Ls(options) => ls::ls(options),
            Self::Put(options) => put::put(options),
            Self::Get(options) => get::get(options),
            Self::Rm(options) => rm::rm(options),
            Self::Trim(options) => trim::trim(options),
            Self::Explain(options) => explain::explain(options),
            Self::Top(options) => top::top(options),
            Self::Doctor(options) => doctor::doctor(options, launcher),
            Self::K8s(command) => k8s::execute(command),
            // The Python package's own entry point takes it before it gets here.
            Self::Ray { .. } => Err(Failure::BadInput(
                "`ebbtide ray` comes with the Python package. In a checkout of ebbtide, run: \
                 pip install '.[ray]'"
                    .into(),
            )),
            Self::Completions { shell } => {
                // Into memory, since the generator panics if it cannot write.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Arguments::command(), "ebbtide", &mut script);
                Ok(io::stdout().write_all(&script)?)
            }
            Self::Keeper => Ok(ebbtide::internal::become_private_keeper()?),
        }
    }
}
