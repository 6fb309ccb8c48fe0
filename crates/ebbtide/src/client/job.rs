//! A job is a process and its descendants. They inherit a secret that names their private
//! store, and whichever needs the store first starts it.

use std::ffi::OsString;
use std::fmt;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;

use rustix::io::Errno;

use super::Session;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::excerpt::excerpt;
use crate::keeper::{Config, ORDERS_VARIABLE, Orders};
use crate::protocol::{Address, Request, Secret};
use crate::sys::process::ProcessId;
use crate::sys::socket;
use crate::{Error, Result};

pub const SOCKET_VARIABLE: &str = "EBBTIDE_SOCKET";
pub const JOB_VARIABLE: &str = "EBBTIDE_JOB";
/// Switches on the Python package's start-up hook. Its value is where to report attachment.
pub const RUN_VARIABLE: &str = "EBBTIDE_RUN";

/// A keeper may be exiting just as we arrive, or its starter may have died.
const START_TRIES: u32 = 5;

/// A command line that ends up in `become_private_keeper`.
#[derive(Clone, Debug)]
pub struct Launcher(pub Vec<OsString>);

impl Default for Launcher {
    fn default() -> Self {
        let command = std::env::var_os("EBBTIDE_COMMAND").unwrap_or_else(|| "ebbtide".into());
        Self(vec![command, "keeper".into()])
    }
}

/// Displays as the value of [`JOB_VARIABLE`], secret included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    secret: Secret,
    root: ProcessId,
    config: Config,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &Orders { secret: self.secret, root: Some(self.root), config: self.config.clone() }
                .to_text(),
        )
    }
}

impl Job {
    /// A new job, rooted at this process.
    pub fn new(config: Config) -> Result<Self> {
        config.check()?;
        Ok(Self { secret: Secret::random()?, root: ProcessId::current(), config })
    }

    /// The same job for all who know `key`, for relatives that share no environment.
    pub fn derive(key: &[u8], root_pid: u32) -> Self {
        let root = ProcessId::of(root_pid);
        let material = [key, &postcard::to_stdvec(&root).unwrap_or_default()].concat();
        Self { secret: Secret::derive("ebbtide job", &material), root, config: Config::default() }
    }

    pub fn parse(text: &str) -> Option<Self> {
        let Orders { secret, root, config } = Orders::from_text(text)?;
        Some(Self { secret, root: root?, config })
    }

    pub fn inherited() -> Option<Self> {
        Self::parse(&std::env::var(JOB_VARIABLE).ok()?)
    }

    /// The store that the user has chosen over the job's own, if any.
    pub fn chosen_address() -> Option<Address> {
        let chosen = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty())?;
        Some(Address::from_bytes(chosen.as_bytes()))
    }

    /// The same job, with the store at `address` as its own, if that is a private one.
    pub(super) fn with_store(&self, address: &Address) -> Option<Self> {
        if let Address::Private(secret) = *address {
            Some(Self { secret, ..self.clone() })
        } else {
            None
        }
    }

    pub fn address(&self) -> Address {
        Address::Private(self.secret)
    }

    pub(super) fn scope_request(&self) -> Request {
        Request::JobScope { job: self.secret.fingerprint(), root: self.root }
    }

    /// Joins the job's own store, which lasts until the root and all members have gone.
    pub fn connect(&self, launcher: &Launcher, deadline: Deadline<'_>) -> Result<Arc<Session>> {
        // On another machine the root is out of sight, and this process stands in for it.
        let root =
            if self.root.is_visible() { self.root.or_its_heir() } else { ProcessId::current() };
        let job = Self { root, ..self.clone() };
        job.start_and_join(
            Orders { secret: self.secret, root: Some(root), config: self.config.clone() },
            launcher,
            deadline,
        )
    }

    /// Starts a further store, which lasts while it has members.
    pub fn start_store(
        &self,
        config: Config,
        launcher: &Launcher,
        deadline: Deadline<'_>,
    ) -> Result<Arc<Session>> {
        config.check()?;
        self.start_and_join(
            Orders { secret: Secret::random()?, root: None, config },
            launcher,
            deadline,
        )
    }

    fn start_and_join(
        &self,
        orders: Orders,
        launcher: &Launcher,
        deadline: Deadline<'_>,
    ) -> Result<Arc<Session>> {
        let address = Address::Private(orders.secret);
        let mut tries = 0;
        loop {
            // Binding is atomic, so of all who try at once exactly one starts the keeper.
            let _keep_waiting =
                match orders.secret.socket_address().and_then(|name| socket::listen(&name)) {
                    Ok(listener) => {
                        let placeholder = address.connect().context("connect to the new store")?;
                        launch(launcher, listener, &orders)?;
                        Some(placeholder)
                    }
                    Err(Errno::ADDRINUSE) => None,
                    Err(errno) => return Err(errno).context("create the store's socket"),
                };
            tries += 1;
            match Session::open(&address, self.clone(), deadline) {
                Err(Error::StoreGone(_)) if tries < START_TRIES => {
                    std::thread::sleep(std::time::Duration::from_millis(10 << tries));
                }
                result => return result,
            }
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
