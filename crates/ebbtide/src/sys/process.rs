//! Naming processes, and leaving a job's process tree.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::{fs, io};

use rustix::process::{Pid, WaitOptions};
use serde::{Deserialize, Serialize};

/// A process, told apart from any that later reuses its id, and from those of other machines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId {
    /// In its own PID namespace.
    pub pid: u32,
    pub(crate) start_ticks: u64,
    /// Digest of the boot and the PID namespace in which `pid` has meaning.
    pub(crate) realm: u64,
}

impl ProcessId {
    /// Nobody can see it, so it keeps nothing alive.
    pub(crate) const NOBODY: Self = Self { pid: 0, start_ticks: 0, realm: 0 };

    /// The process that has this id here and now.
    pub fn of(pid: u32) -> Self {
        Self { pid, start_ticks: start_ticks(pid).unwrap_or(0), realm: own_realm() }
    }

    /// This process.
    pub fn current() -> Self {
        Self::of(std::process::id())
    }

    /// Whether [`Self::is_running`] can tell anything from here.
    pub fn is_visible(&self) -> bool {
        self.start_ticks != 0 && self.realm == own_realm()
    }

    /// False once it has gone, even if another has its id.
    pub fn is_running(&self) -> bool {
        match start_ticks(self.pid) {
            Ok(ticks) => ticks == self.start_ticks,
            // Running out of descriptors or memory says nothing about the process.
            Err(error) => {
                matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM))
            }
        }
    }

    /// Once this ancestor of ours has exited, our topmost one that it left behind, such as a
    /// daemon. Whoever adopted that one is older than both.
    pub(crate) fn or_its_heir(self) -> Self {
        if self.is_running() {
            return self;
        }
        let parent = |pid: &u32| Some(parent_and_start_ticks(*pid).ok()?.0);
        let is_younger =
            |pid: &u32| *pid > 1 && start_ticks(*pid).is_ok_and(|t| t >= self.start_ticks);
        let line = std::iter::successors(Some(std::process::id()), parent);
        line.take_while(is_younger).last().map_or(self, Self::of)
    }
}

fn start_ticks(pid: u32) -> io::Result<u64> {
    Ok(parent_and_start_ticks(pid)?.1)
}

fn parent_and_start_ticks(pid: u32) -> io::Result<(u32, u64)> {
    let stat = fs::read(format!("/proc/{pid}/stat"))?;
    let stat = String::from_utf8_lossy(&stat);
    let fields: Vec<_> = stat.rsplit(')').next().unwrap_or("").split_ascii_whitespace().collect();
    // A zombie with other threads is a live process whose main thread has left.
    let has_exited = fields.first() == Some(&"Z") && fields.get(17) == Some(&"1");
    let ticks = fields.get(19).and_then(|ticks| ticks.parse::<u64>().ok());
    // Plus one, because zero stands for "unknown".
    let ticks = ticks.filter(|_| !has_exited).map(|ticks| ticks + 1);
    let parent = fields.get(1).and_then(|pid| pid.parse().ok());
    parent.zip(ticks).ok_or(io::ErrorKind::NotFound.into())
}

fn own_realm() -> u64 {
    let mut digest = blake3::Hasher::new();
    digest.update(&fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default());
    digest.update(&fs::metadata("/proc/self/ns/pid").map_or(0, |ns| ns.ino()).to_le_bytes());
    let mut realm = [0; 8];
    digest.finalize_xof().fill(&mut realm);
    u64::from_le_bytes(realm)
}

/// A short description of this process, such as `python train.py`.
pub(crate) fn own_label() -> String {
    let command = fs::read("/proc/self/cmdline").unwrap_or_default();
    let command = String::from_utf8_lossy(&command);
    let words = command.split('\0').take(3).map(|word| word.rsplit('/').next().unwrap_or(word));
    words.collect::<Vec<_>>().join(" ").trim().into()
}

/// Runs `work` in an orphan in a session of its own, where the job's signals do not reach.
///
/// The orphan keeps the descriptors in `keep` and no others. Fails unless the caller has just
/// one thread, because only then may a forked child run ordinary code.
pub fn run_detached(keep: &[BorrowedFd<'_>], work: impl FnOnce()) -> io::Result<()> {
    let no_proc = |error| io::Error::other(format!("is /proc mounted? {error}"));
    if fs::read_dir("/proc/self/task").map_err(no_proc)?.count() != 1 {
        return Err(io::Error::other("cannot detach from a process with several threads"));
    }
    let keep: Vec<_> = keep.iter().map(AsRawFd::as_raw_fd).collect();
    // SAFETY: there is one thread, so no lock is held in the children. They end in `_exit` and
    // never return, so the owners of the descriptors that they close are never dropped.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::setsid();
            // Schedulers send these to every process of a job, which then still needs us.
            for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2]
            {
                libc::signal(signal, libc::SIG_IGN);
            }
            if libc::fork() == 0 {
                close_all_but(&keep);
                let _ = std::env::set_current_dir("/");
                let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            }
            libc::_exit(0);
        }
        child
    };
    let child = Pid::from_raw(child.max(0)).ok_or_else(io::Error::last_os_error)?;
    // Fails only where SIGCHLD is ignored, and then there is nothing to reap.
    let _ =
        rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(child), WaitOptions::empty()));
    Ok(())
}

/// # Safety
/// No owner of any other descriptor may be used or dropped afterwards.
unsafe fn close_all_but(keep: &[RawFd]) {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: the caller has given these descriptors up.
    unsafe {
        for fd in open.into_iter().filter(|fd| !keep.contains(fd)) {
            libc::close(fd);
        }
        // Plug the standard streams, so that no file that we open takes their place. A jail may
        // have no /dev/null.
        for _ in (0..3).filter(|fd| !keep.contains(fd)) {
            libc::open(c"/".as_ptr(), libc::O_PATH);
        }
    }
}
