//! Telling the user of `run` that the program never used the store.

use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use ebbtide::internal::{ProcessId, run_detached};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use crate::say;

/// How often to look at the clock, and for the program's exit on a kernel without pidfds.
const POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// How long to wait for a report where we may not outlive the program.
const GRACE: Duration = Duration::from_secs(5);
const ADVICE: &str = "Run `pip install ebbtide` in the program's environment.";

enum Outcome {
    Attached,
    Exited,
    Overdue,
}

/// Leaves behind a process that ends with the first report to `name`, or else speaks up.
pub(crate) fn watch_for_attachment(name: &str) -> io::Result<()> {
    let reports = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    reports.set_nonblocking(true)?;
    let (program, pid) = (ProcessId::current(), rustix::process::getpid());
    // A container or a service ends with its main program, and the watcher is killed with it.
    let is_main = pid.is_init() || rustix::process::getppid().is_some_and(Pid::is_init);
    let deadline = is_main.then(|| Instant::now() + GRACE);
    run_detached(&[reports.as_fd(), io::stderr().as_fd()], || {
        let _ = rustix::thread::set_name(c"ebbtide-watch");
        match await_outcome(&reports, program, pid, deadline) {
            Outcome::Attached => {}
            Outcome::Exited => say(format_args!(
                "nothing attached: the command started no Python that has ebbtide installed, \
                 so it ran without the store. {ADVICE}"
            )),
            Outcome::Overdue => say(format_args!(
                "nothing attached in the first {} s. That is fine if the command starts Python \
                 later. If not: {ADVICE}",
                GRACE.as_secs()
            )),
        }
    })
}

fn await_outcome(
    reports: &UnixDatagram,
    program: ProcessId,
    pid: Pid,
    deadline: Option<Instant>,
) -> Outcome {
    let exit = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
    let sources = [Some(reports.as_fd()), exit.as_ref().map(AsFd::as_fd)];
    let mut sources: Vec<_> =
        sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    let timeout = (exit.is_none() || deadline.is_some()).then_some(&POLL);
    loop {
        let has_exited =
            sources.get(1).map_or_else(|| !program.is_running(), |exit| !exit.revents().is_empty());
        if reports.recv(&mut [0]).is_ok() {
            return Outcome::Attached;
        }
        if has_exited {
            return Outcome::Exited;
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            return Outcome::Overdue;
        }
        let _ = rustix::event::poll(&mut sources, timeout);
    }
}
