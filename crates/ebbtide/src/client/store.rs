//! The public face of a session, over bytes.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::draft::{Draft, RawDraft, Writer, put_small};
use super::launch::{Launcher, open_session, report_attachment};
use super::names::Names;
use super::reference::Ref;
use super::reports::Reports;
use super::session::{JOB_VARIABLE, Job, RUN_VARIABLE, SOCKET_VARIABLE, Session};
use super::view::{Object, View};
use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
use crate::format::{ArrayHeader, Contents, Layout};
use crate::protocol::{Address, NamedObject, Stats};
use crate::{Config, Result, sys};

/// A connection to a store. It may be cloned, shared between threads, and inherited by `fork`.
#[derive(Clone, Debug)]
pub struct Store {
    session: Arc<Session>,
    timeout: Duration,
}

fn own_job() -> Result<Job> {
    static OWN: OnceLock<Job> = OnceLock::new();
    let candidate = Job::inherited().map_or_else(|| Job::new(Config::default()), Ok)?;
    Ok(OWN.get_or_init(|| candidate).clone())
}

impl Store {
    /// Connects to the store at `EBBTIDE_SOCKET` if that is set, or else to the job's private one.
    ///
    /// Starting a private store runs the `ebbtide` command, from `EBBTIDE_COMMAND` or `PATH`.
    pub fn connect() -> Result<Self> {
        let deadline = Deadline::after(DEFAULT_TIMEOUT);
        match Job::chosen_address() {
            Some(address) => open_session(&address, own_job()?, deadline),
            None => own_job()?.connect(&Launcher::default(), deadline),
        }
        .map(Self::from_session)
    }

    /// Connects to the store that `ebbtide serve` keeps at `socket`.
    pub fn connect_to(socket: impl AsRef<Path>) -> Result<Self> {
        let address = Address::from_bytes(socket.as_ref().as_os_str().as_bytes());
        open_session(&address, own_job()?, Deadline::after(DEFAULT_TIMEOUT)).map(Self::from_session)
    }

    /// Starts a new private store, which ends when no process is connected to it.
    pub fn start(config: Config) -> Result<Self> {
        own_job()?
            .start_store(config, &Launcher::default(), Deadline::after(DEFAULT_TIMEOUT))
            .map(Self::from_session)
    }

    #[doc(hidden)]
    pub fn from_session(session: Arc<Session>) -> Self {
        std::env::var_os(RUN_VARIABLE).inspect(|watcher| report_attachment(watcher.as_bytes()));
        Self { session, timeout: DEFAULT_TIMEOUT }
    }

    pub(super) fn session(&self) -> &Arc<Session> {
        &self.session
    }

    pub(super) fn deadline(&self) -> Deadline<'static> {
        Deadline::after(self.timeout)
    }

    /// Sets how long this handle waits for room in a full store. The default is 10 s.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Makes `connect()` in the command's process, Rust or Python, reach this store.
    pub fn share_with<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let (job, address) = (&self.session.job, self.session.address());
        match job.with_store(address) {
            Some(job) => command.env(JOB_VARIABLE, job.to_string()).env_remove(SOCKET_VARIABLE),
            None => {
                let socket = address.to_bytes();
                command
                    .env(JOB_VARIABLE, job.to_string())
                    .env(SOCKET_VARIABLE, std::ffi::OsStr::from_bytes(&socket))
            }
        }
    }

    /// Copies `bytes` into the store.
    pub fn put(&self, bytes: &[u8]) -> Result<Ref> {
        if let Some(object) = put_small(&self.session, Contents::Bytes, bytes) {
            return Ok(object);
        }
        let layout = Layout::new(Contents::Bytes, bytes.len()).copied_from(bytes.as_ptr());
        let mut draft = self.draft(&layout, Writer::Call)?;
        sys::copy_into_object(&mut draft, bytes, bytes.len());
        draft.seal()
    }

    /// Reserves `len` bytes to fill in place.
    pub fn create(&self, len: usize) -> Result<Draft> {
        self.draft(&Layout::new(Contents::Bytes, len), Writer::Program)
    }

    /// Reserves a row-major array, which Python reads as a NumPy array. `dtype` is NumPy's type
    /// string, such as `<f4`.
    pub fn create_array(&self, dtype: &str, shape: &[u64]) -> Result<Draft> {
        let array = ArrayHeader { dtype: dtype.as_bytes(), shape, fortran_order: false };
        self.draft(&Layout::new(Contents::Array(array), array.data_bytes()?), Writer::Program)
    }

    #[inline(always)]
    fn draft(&self, layout: &Layout<'_>, writer: Writer) -> Result<Draft> {
        match RawDraft::recycle(&self.session, layout, writer)? {
            Some(draft) => Ok(Draft(draft)),
            None => RawDraft::reserve(&self.session, layout, writer, self.deadline()).map(Draft),
        }
    }

    /// Waits for room as `put` does, if the object has to come back from disk.
    pub fn get(&self, object: &Ref) -> Result<View> {
        View::new(match Object::try_read(&self.session, object)? {
            Some(object) => object,
            None => Object::read(&self.session, object, self.deadline())?,
        })
    }

    /// Keeps `object` under `name` until it is deleted or replaced, or `ttl` has passed.
    pub fn set_name(&self, name: &str, object: &Ref, ttl: Option<Duration>) -> Result<()> {
        Names(&self.session).set(name, object, ttl, self.deadline())
    }

    /// Waits up to `timeout` for the name to appear.
    pub fn lookup(&self, name: &str, timeout: Duration) -> Result<Option<Ref>> {
        Names(&self.session).lookup(name, Deadline::after(timeout))
    }

    /// Returns whether the name existed. Refs and views of its object stay valid.
    pub fn delete(&self, name: &str) -> Result<bool> {
        Names(&self.session).delete(name, self.deadline())
    }

    /// In the order of their names.
    pub fn names(&self) -> Result<Vec<NamedObject>> {
        Names(&self.session).list(self.deadline())
    }

    /// Where the store's memory is.
    pub fn stats(&self) -> Result<Stats> {
        Reports(&self.session).stats(self.deadline())
    }

    /// Returns all warm memory to the kernel now.
    pub fn trim(&self) -> Result<()> {
        Reports(&self.session).trim(self.deadline())
    }
}
