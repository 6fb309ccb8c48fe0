//! This process's part in its job.

use core::ffi::c_int;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{FlockOperation, Mode, OFlags};
use rustix::io::Result;

use super::holder::{self, Reply};
use super::names::{self, Settings};
use super::wire::Request;
use crate::sys::once::Once;
use crate::sys::start::{self, Start};
use crate::sys::text::{PathText, Text};
use crate::sys::{exit, locks};

/// A copy, because programs write their titles over their environment.
static TEXT: Once<Text<512>> = Once::new();
static SETTINGS: Once<Job> = Once::new();
static HAS_STARTED: AtomicBool = AtomicBool::new(false);
static REPORTS_EXIT: AtomicBool = AtomicBool::new(false);

pub(super) type Job = Settings<'static>;

/// `None` without `--shm`.
#[inline]
pub(super) fn current() -> Option<&'static Job> {
    // The constructors of other libraries run before ours.
    SETTINGS.get().or_else(|| if HAS_STARTED.load(Relaxed) { None } else { load() })
}

#[cold]
fn load() -> Option<&'static Job> {
    let text = Text::of(&[start::early_variable(names::VARIABLE)?.to_bytes()]).ok()?;
    SETTINGS.set(Settings::parse(TEXT.set(text)?.bytes())?)
}

/// Keeps the job from ending while this process, or a fork of it, lives.
pub(super) fn join(_: &Start) -> Option<&'static Job> {
    let job = current();
    HAS_STARTED.store(true, Relaxed);
    let job = job?;
    let _ = job.lock_members();
    if job.is_main() && exit::call_at_exit(exiting_with_streams) {
        // It refuses a process that has the same id in another PID namespace.
        REPORTS_EXIT.store(job.ask(Request::Started, &[]).is_ok(), Relaxed);
    }
    Some(job)
}

/// As PID 1 exits, its files are copied even if they are open, so they must be complete.
fn exiting_with_streams(status: i32) {
    if rustix::process::getpid().is_init() {
        exit::flush_streams();
    }
    exiting(status);
}

/// Files that a job leaves are kept, unless it was killed. Only its main process can tell.
pub(super) fn exiting(status: i32) {
    report(Request::Exiting(status.to_le_bytes()[0]));
}

/// The next program may not load the library, and its silent exit must not pass for a kill.
pub(super) fn replacing(exec: &dyn Fn() -> c_int) -> c_int {
    report(Request::Replacing);
    let failure = exec();
    report(Request::Started);
    failure
}

fn report(news: Request) {
    if let Some(job) = current().filter(|job| REPORTS_EXIT.load(Relaxed) && job.is_main()) {
        let _ = job.ask(news, &[]);
    }
}

impl Job {
    pub(super) fn ask(&self, request: Request, files: &[BorrowedFd]) -> Result<Reply> {
        holder::ask(self.id, self.key, request, files)
    }

    /// The path of `name` in the folder that has the job's names.
    pub(super) fn path_of(&self, name: &[&[u8]]) -> Result<PathText> {
        let mut path = match self.device {
            Some(_) => Text::of(&[names::DEV_SHM.as_bytes(), b"/"]),
            None => Text::format(format_args!("{}/{}/{}/", self.place, self.id, names::STAND_IN)),
        }?;
        name.iter().try_for_each(|part| path.push(part))?;
        Ok(path)
    }

    fn is_main(&self) -> bool {
        rustix::process::getpid().as_raw_pid() == self.main_pid
    }

    fn lock_members(&self) -> Result<()> {
        let path = PathText::format(format_args!("{}/{}/{}", self.place, self.id, names::MEMBERS))?;
        let file = rustix::fs::open(path.c_str(), OFlags::CLOEXEC, Mode::empty())?;
        rustix::fs::flock(&file, FlockOperation::LockShared)?;
        locks::keep_open_by_mapping(file.as_fd())
    }
}
