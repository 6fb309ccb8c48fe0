//! The command line.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use ebbtide::internal::{Address, Job, Patience, Session, parse_disk_size, parse_duration};
use ebbtide::{Config, Retain, Size, Store};

use crate::Failure;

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
    Run {
        #[command(flatten)]
        settings: Settings,
        /// Serve a dashboard and /metrics, at a port on loopback or at HOST:PORT
        #[arg(long, value_name = "ADDR")]
        http: Option<crate::dashboard::Endpoint>,
        /// End with what was carried, the peak memory, and any fallback
        #[arg(long)]
        summary: bool,
        /// Pin a loader's batches for CUDA in place, with no copy (unverified on a GPU)
        #[arg(long)]
        pin: bool,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Keep a store that outlives its jobs, until SIGTERM or Ctrl-C
    Serve(crate::serve::Options),
    /// Show where a store's memory is
    Stats {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List the named objects
    Ls {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Store a file's bytes under a name
    Put {
        #[command(flatten)]
        target: Target,
        name: String,
        /// A file, or - for standard input
        file: PathBuf,
        /// Delete the name after this long, such as 90s or 2h
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        ttl: Option<Duration>,
        /// How long to wait for room in a full store
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "10s")]
        timeout: Duration,
    },
    /// Write a named object's bytes to standard output
    Get {
        #[command(flatten)]
        target: Target,
        name: String,
        /// How long to wait for the name to appear
        #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "0")]
        timeout: Duration,
    },
    /// Delete names; views of their objects stay valid
    Rm {
        #[command(flatten)]
        target: Target,
        #[arg(required = true)]
        names: Vec<String>,
    },
    /// Give warm memory back to the system now
    Trim {
        #[command(flatten)]
        target: Target,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Show where this machine's memory is, and how to get it back
    Explain {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Watch memory and stores live, in the terminal or in a browser
    Top {
        /// Print JSON, once
        #[arg(long, conflicts_with = "http")]
        json: bool,
        /// Serve a dashboard and /metrics instead, at a port on loopback or at HOST:PORT
        #[arg(long, value_name = "ADDR")]
        http: Option<crate::dashboard::Endpoint>,
    },
    /// Check whether a loader will work here, and print the fix if not
    Doctor {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Give Kubernetes workloads a usable /dev/shm
    #[command(subcommand)]
    K8s(crate::k8s::Command),
    /// Work with a Ray cluster; see `ebbtide ray --help`
    #[command(disable_help_flag = true)]
    Ray {
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// How the libraries start a private store
    #[command(hide = true)]
    Keeper,
}

#[derive(Args)]
pub(crate) struct Settings {
    /// The most memory to hold, such as 512MiB, 2G or 50% [default: whatever is free]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    limit: Option<Size>,
    /// How long freed memory stays warm: 0, a duration, or forever [default: adaptive]
    #[arg(long, value_name = "DURATION")]
    retain: Option<Retain>,
    /// When full, move objects that nobody is viewing to this directory [default: never]
    #[arg(long, value_name = "DIR")]
    spill_dir: Option<PathBuf>,
    /// The most disk space for that [default: nearly all that is free]
    #[arg(long, value_name = "SIZE", value_parser = parse_disk_size, requires = "spill_dir")]
    spill_limit: Option<Size>,
}

impl Settings {
    pub(crate) fn config(&self) -> Config {
        let config = Config::default().retain(self.retain.unwrap_or_default());
        let config = self.spill_dir.iter().fold(config, Config::spill_dir);
        let config = self.spill_limit.into_iter().fold(config, Config::spill_limit);
        self.limit.into_iter().fold(config, Config::limit)
    }

    pub(crate) fn are_given(&self) -> bool {
        self.limit.is_some() || self.retain.is_some() || self.spill_dir.is_some()
    }
}

#[derive(Args)]
pub(crate) struct Target {
    /// The store's socket [default: EBBTIDE_SOCKET, or else the enclosing job's store]
    #[arg(long, value_name = "PATH")]
    socket: Option<OsString>,
}

impl Target {
    pub(crate) fn address(&self) -> Result<Address, Failure> {
        let given = self.socket.as_ref().map(|socket| Address::from_bytes(socket.as_bytes()));
        given.or_else(Job::chosen_address).or_else(|| Some(Job::inherited()?.address())).ok_or_else(
            || Failure::BadInput("which store? Pass --socket PATH, or set EBBTIDE_SOCKET.".into()),
        )
    }

    pub(crate) fn connect(&self) -> Result<Store, Failure> {
        let job = Job::inherited().map_or_else(|| Job::new(Config::default()), Ok)?;
        Ok(Store::from_session(Session::open(&self.address()?, job, Patience::of(Duration::ZERO))?))
    }
}
