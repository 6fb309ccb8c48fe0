//! The options that several commands share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ebbtide::internal::{
    Address, Admin, DEFAULT_TIMEOUT, Deadline, Job, open_session, parse_disk_size,
};
use ebbtide::{Config, Retain, Size, Store};

use super::cautions;
use crate::failure::Failure;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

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
        let config = Config::default().retain(self.retain());
        let config = self.spill_dir.iter().fold(config, Config::spill_dir);
        let config = self.spill_limit.into_iter().fold(config, Config::spill_limit);
        self.limit.into_iter().fold(config, Config::limit)
    }

    pub(crate) fn cautions(&self) -> Vec<String> {
        cautions::about(self.limit, self.spill_dir.as_deref())
    }

    pub(crate) fn retain(&self) -> Retain {
        self.retain.unwrap_or_default()
    }

    /// `--retain` is also for the Ray nodes of `--ray`.
    pub(crate) fn are_for_the_store(&self, has_ray: bool) -> bool {
        self.limit.is_some() || (self.retain.is_some() && !has_ray) || self.spill_dir.is_some()
    }
}

#[derive(Args)]
pub(crate) struct Query {
    #[command(flatten)]
    pub target: Target,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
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

    /// For what needs no object's bytes, which root and the server's user may do to any tenant.
    pub(crate) fn administer(&self) -> Result<Admin, Failure> {
        Ok(Admin::connect(&self.address()?, ANSWER_TIMEOUT)?)
    }

    pub(crate) fn connect(&self) -> Result<Store, Failure> {
        let job = Job::inherited().map_or_else(|| Job::new(Config::default()), Ok)?;
        Ok(Store::from_session(open_session(
            &self.address()?,
            job,
            Deadline::after(DEFAULT_TIMEOUT),
        )?))
    }
}
