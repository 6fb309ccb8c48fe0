//! A job is a process and its descendants. They inherit a secret that names their private
//! store, and whichever needs the store first starts it.

use std::fmt;
use std::os::unix::ffi::OsStrExt;

use crate::Result;
use crate::keeper::{Config, Orders};
use crate::protocol::{Address, Request, Secret};
use crate::sys::process::ProcessId;

/// Names a store to use in place of the job's own.
pub const SOCKET_VARIABLE: &str = "EBBTIDE_SOCKET";
/// Hands a [`Job`] down.
pub const JOB_VARIABLE: &str = "EBBTIDE_JOB";
/// Switches on the Python package's start-up hook. Its value is where to report attachment.
pub const RUN_VARIABLE: &str = "EBBTIDE_RUN";

/// Displays as the value of [`JOB_VARIABLE`], secret included.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    secret: Secret,
    root: ProcessId,
    config: Config,
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.orders().to_text())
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

    /// The reverse of its display.
    pub fn parse(text: &str) -> Option<Self> {
        let Orders { secret, root, config } = Orders::from_text(text)?;
        Some(Self { secret, root: root?, config })
    }

    /// The one in the environment.
    pub fn inherited() -> Option<Self> {
        Self::parse(&std::env::var(JOB_VARIABLE).ok()?)
    }

    /// The store that the user has chosen over the job's own, if any.
    pub fn chosen_address() -> Option<Address> {
        let chosen = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty())?;
        Some(Address::from_bytes(chosen.as_bytes()))
    }

    /// The same job, with the store at `address` as its own, if that is a private one.
    pub(crate) fn with_store(&self, address: &Address) -> Option<Self> {
        if let Address::Private(secret) = *address {
            Some(Self { secret, ..self.clone() })
        } else {
            None
        }
    }

    /// Of the job's own store.
    pub fn address(&self) -> Address {
        Address::Private(self.secret)
    }

    pub(crate) fn scope_request(&self) -> Request {
        Request::JobScope { job: self.secret.fingerprint(), root: self.root }
    }

    pub(crate) fn orders(&self) -> Orders {
        Orders { secret: self.secret, root: Some(self.root), config: self.config.clone() }
    }

    /// The same job, with a root that this process can see.
    pub(crate) fn seen_from_here(&self) -> Self {
        // On another machine the root is out of sight, and this process stands in for it.
        let root =
            if self.root.is_visible() { self.root.or_its_heir() } else { ProcessId::current() };
        Self { root, ..self.clone() }
    }
}
