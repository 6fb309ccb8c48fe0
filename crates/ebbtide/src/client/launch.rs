//! Joining a store as part of a job, and starting its keeper if it has none.

use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::scope::Scope;
use super::session::{Job, Session, join};
use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
use crate::error::Context;
use crate::excerpt::excerpt;
use crate::keeper::{Config, ORDERS_VARIABLE, Orders};
use crate::protocol::{Address, Secret};
use crate::sys::socket;
use crate::{Error, Result};

/// A keeper may be exiting just as we arrive, or its starter may have died.
const START_TRIES: u32 = 5;
/// Failing takes less than this unless the keeper is stopped, when another try is in vain.
const QUICK_FAILURE: Duration = Duration::from_millis(500);

/// A command line that ends up in `become_private_keeper`.
#[derive(Clone, Debug)]
pub struct Launcher(pub Vec<OsString>);

impl Default for Launcher {
    fn default() -> Self {
        let command = std::env::var_os("EBBTIDE_COMMAND").unwrap_or_else(|| "ebbtide".into());
        Self(vec![command, "keeper".into()])
    }
}

/// Joins the store at `address`, or returns this process's session with it.
pub fn open_session(address: &Address, job: Job, deadline: Deadline<'_>) -> Result<Arc<Session>> {
    let session = join(address, job, deadline)?;
    // Taken early, so that it is open as long as any of the job's processes is connected.
    // A failure now shows again when the scope is needed.
    match Scope::of_job(&session, deadline) {
        Err(Error::Interrupted) => Err(Error::Interrupted),
        _ => Ok(session),
    }
}

impl Job {
    /// Joins the job's own store, which lasts until the root and all members have gone.
    pub fn connect(&self, launcher: &Launcher, deadline: Deadline<'_>) -> Result<Arc<Session>> {
        let job = self.seen_from_here();
        start_and_join(&job, &job.orders(), launcher, deadline)
    }

    /// Starts a further store, which lasts while it has members.
    pub fn start_store(
        &self,
        config: Config,
        launcher: &Launcher,
        deadline: Deadline<'_>,
    ) -> Result<Arc<Session>> {
        config.check()?;
        let orders = Orders { secret: Secret::random()?, root: None, config };
        start_and_join(self, &orders, launcher, deadline)
    }
}

fn start_and_join(
    job: &Job,
    orders: &Orders,
    launcher: &Launcher,
    deadline: Deadline<'_>,
) -> Result<Arc<Session>> {
    let address = Address::Private(orders.secret);
    let mut tries = 0;
    loop {
        // Binding is atomic, so of all who try at once exactly one starts the keeper.
        let (_keep_waiting, deadline) =
            match orders.secret.socket_address().and_then(|name| socket::listen(&name)) {
                Ok(listener) => {
                    let placeholder = address.connect().context("connect to the new store")?;
                    launch(launcher, listener, orders)?;
                    (Some(placeholder), deadline.within(DEFAULT_TIMEOUT))
                }
                Err(Errno::ADDRINUSE) => (None, deadline),
                Err(errno) => return Err(errno).context("create the store's socket"),
            };
        tries += 1;
        let began = Instant::now();
        match open_session(&address, job.clone(), deadline) {
            Err(Error::StoreGone(_))
                if tries < START_TRIES
                    && !(deadline.is_over() && began.elapsed() > QUICK_FAILURE) =>
            {
                std::thread::sleep(Duration::from_millis(10 << tries));
            }
            result => return result,
        }
    }
}

/// Tells `ebbtide run` that it has reached a program. It listens for the first report only.
pub fn report_attachment(watcher: &[u8]) {
    let _ = UnixDatagram::unbound().and_then(|socket| {
        socket.set_nonblocking(true)?;
        socket.send_to_addr(b"!", &SocketAddr::from_abstract_name(watcher)?)
    });
}

fn launch(launcher: &Launcher, listener: OwnedFd, orders: &Orders) -> Result<()> {
    let failed = |why: &dyn fmt::Display| {
        Error::StoreGone(format!(
            "cannot start a keeper with {:?}: {why}. Put the `ebbtide` command on PATH, or name it in EBBTIDE_COMMAND.",
            launcher.0.first().map(|program| excerpt(program.display())).unwrap_or_default()
        ))
    };
    let (program, arguments) =
        launcher.0.split_first().ok_or_else(|| failed(&"the command is empty"))?;
    // The command is a temporary, so that our copy of the listener closes at once.
    let mut child = Command::new(program)
        .args(arguments)
        .env(ORDERS_VARIABLE, orders.to_text())
        .env_remove("LD_PRELOAD")
        .process_group(0)
        .stdin(listener)
        // Nothing is written to it, and a jail may have no /dev/null.
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| failed(&error))?;
    match child.wait() {
        Ok(status) if !status.success() => Err(failed(&status)),
        // Waiting fails where the program reaps children itself. Connecting will tell.
        _ => Ok(()),
    }
}
