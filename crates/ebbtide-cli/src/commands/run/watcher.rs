//! The process that `run` leaves behind, to say that nothing attached or that `/dev/shm` has
//! filled up, or to give the summary.
//!
//! The program's Pythons send it one datagram for each thing that they have to report.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};

use ebbtide::internal::{ProcessId, run_detached};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use super::filling::Filling;
use super::summary::Summary;
use crate::output::say;

/// How often to look at the clock, and for the program's exit on a kernel without pidfds.
const POLL: Duration = Duration::from_millis(50);
/// How long to wait for a report where we may not outlive the program.
const GRACE: Duration = Duration::from_secs(5);
const ADVICE: &str = "In a checkout of ebbtide, run `pip install .` with the program's own pip.";
const MAX_REPORT_BYTES: usize = 1024;

enum Event {
    Report(String, SocketAddr),
    Exited,
    Overdue,
}

struct Watcher<'a> {
    reports: &'a UnixDatagram,
    program: ProcessId,
    exit: Option<OwnedFd>,
    filling: RefCell<Option<Filling>>,
}

/// Leaves behind a process that listens at `name`. Without a summary, it takes only one report.
/// With `has_shm`, a job needs no Python to gain something.
pub(crate) fn watch(name: &str, summary: Option<Summary>, has_shm: bool) -> io::Result<()> {
    let reports = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    reports.set_nonblocking(true)?;
    let (program, pid) = (ProcessId::current(), rustix::process::getpid());
    // A container or a service ends with its main program, and the watcher is killed with it.
    let is_main = pid.is_init() || rustix::process::getppid().is_some_and(Pid::is_init);
    let deadline = (is_main && !has_shm).then(|| Instant::now() + GRACE);
    let filling = RefCell::new(Filling::from_now().filter(|_| !has_shm));
    run_detached(&[reports.as_fd(), io::stderr().as_fd()], || {
        let _ = rustix::thread::set_name(c"ebbtide-watch");
        let exit = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
        let watcher = Watcher { reports: &reports, program, exit, filling };
        // Now, because the store ends with the program.
        let summary = summary.map(|summary| summary.keeping_store_open().watching_ray(name));
        match watcher.next(deadline) {
            Event::Report(..) => {}
            Event::Exited if has_shm => return,
            Event::Exited => {
                return say(format_args!(
                    "nothing attached: the command started no Python that has ebbtide installed, \
                     so it ran without the store. {ADVICE}"
                ));
            }
            Event::Overdue => say(format_args!(
                "nothing attached in the first {} s. That is fine if the command starts Python \
                 later. If not: {ADVICE}",
                GRACE.as_secs()
            )),
        }
        if let Some(summary) = summary {
            watcher.summarise(summary);
        } else if watcher.filling.borrow().is_some() {
            let _ = reports.shutdown(std::net::Shutdown::Read);
            watcher.wait_for_exit();
        }
        if pid.is_init() {
            linger(&reports);
        }
    })
}

/// PID 1 has adopted us, and its `wait` would take our exit for that of a child of its own. The
/// kernel ends us with it.
fn linger(reports: &UnixDatagram) -> ! {
    let _ = reports.shutdown(std::net::Shutdown::Read);
    loop {
        std::thread::park();
    }
}

impl Watcher<'_> {
    fn summarise(&self, mut summary: Summary) {
        while let Event::Report(report, sender) = self.next(None) {
            // The program waits for the answer, so that the summary comes before its end.
            if report == "exiting" {
                summary.print();
                let _ = self.reports.send_to_addr(b"!", &sender);
                return;
            }
            summary.add(&report);
        }
        summary.print();
    }

    fn wait_for_exit(&self) {
        let mut exit = Vec::from_iter(self.exit.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        while let Some(timeout) = self.look_at_dev_shm(self.exit.is_none().then_some(POLL))
            && !self.has_exited(exit.first())
        {
            let _ = rustix::event::poll(&mut exit, Some(&timeout));
        }
    }

    fn has_exited(&self, exit: Option<&PollFd>) -> bool {
        exit.map_or_else(|| !self.program.is_running(), |exit| !exit.revents().is_empty())
    }

    /// Gives the time until the next look, or `timeout` if that is less.
    fn look_at_dev_shm(&self, timeout: Option<Duration>) -> Option<Timespec> {
        let mut filling = self.filling.borrow_mut();
        let pause = filling.as_mut().and_then(Filling::look);
        filling.take_if(|_| pause.is_none());
        pause.into_iter().chain(timeout).min()?.try_into().ok()
    }

    fn next(&self, deadline: Option<Instant>) -> Event {
        let sources = [Some(self.reports.as_fd()), self.exit.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let timeout = (self.exit.is_none() || deadline.is_some()).then_some(POLL);
        let mut report = [0; MAX_REPORT_BYTES];
        loop {
            // Read first, so that no report from before the exit is missed.
            let has_exited = self.has_exited(sources.get(1));
            if let Ok((len, sender)) = self.reports.recv_from(&mut report) {
                return Event::Report(String::from_utf8_lossy(&report[..len]).into(), sender);
            }
            let timeout = self.look_at_dev_shm(timeout);
            if has_exited {
                return Event::Exited;
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Event::Overdue;
            }
            let _ = rustix::event::poll(&mut sources, timeout.as_ref());
        }
    }
}
