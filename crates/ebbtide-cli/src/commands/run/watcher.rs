//! The process that `run` leaves behind. It follows the job until the program ends, and also says
//! if nothing attached or `/dev/shm` has filled up.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use ebbtide::internal::{Job, ProcessId, run_detached};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Pid, PidfdFlags};

use super::filling::Filling;
use super::mailbox::{Letter, Mailbox};
use super::observer::{Observer, Outputs};
use crate::output::say;
use crate::survey::loaders::QUESTION;

/// How often to look for the program's exit on a kernel without pidfds.
const POLL: Duration = Duration::from_millis(50);
/// How long to wait for a report where we may not outlive the program.
const GRACE: Duration = Duration::from_secs(5);
const ADVICE: &str = "In a checkout of ebbtide, run `pip install .` with the program's own pip.";
/// More than the kernel queues, so that none is left from before the program's exit.
const MOST_LETTERS_AT_ONCE: usize = 4096;

pub(super) struct Orders<'a> {
    /// Of its socket.
    pub name: &'a str,
    pub job: &'a Job,
    pub outputs: Outputs,
    pub has_shm: bool,
    /// Whether the job gains nothing unless a Python attaches.
    pub needs_python: bool,
    pub needs_raylet: bool,
}

struct Watcher<'a> {
    mailbox: &'a Mailbox,
    program: ProcessId,
    exit: Option<OwnedFd>,
    observer: Observer<'a>,
    filling: Option<Filling>,
    awaits_attachment: bool,
    awaits_raylet: bool,
    attachment_due_at: Option<Instant>,
}

pub(super) fn watch(orders: &Orders<'_>) -> io::Result<()> {
    let mailbox = Mailbox::bind(orders.name)?;
    let (program, pid) = (ProcessId::current(), rustix::process::getpid());
    // A container or a service ends with its main program, and the watcher is killed with it.
    let is_main = pid.is_init() || rustix::process::getppid().is_some_and(Pid::is_init);
    let filling = Filling::from_now().filter(|_| !orders.has_shm);
    let stderr = io::stderr();
    let kept = [mailbox.as_fd(), stderr.as_fd()].into_iter().chain(orders.outputs.files());
    run_detached(&Vec::from_iter(kept), || {
        let _ = rustix::thread::set_name(c"ebbtide-watch");
        let watcher = Watcher {
            mailbox: &mailbox,
            program,
            exit: rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok(),
            observer: Observer::new(&orders.outputs, orders.job, orders.name),
            filling,
            awaits_attachment: orders.needs_python,
            awaits_raylet: orders.needs_raylet,
            attachment_due_at: is_main.then(|| Instant::now() + GRACE),
        };
        watcher.follow();
        // PID 1 has adopted us, and its `wait` would take our exit for that of a child of its own.
        // The kernel ends us with it.
        if pid.is_init() {
            mailbox.close();
            loop {
                std::thread::park();
            }
        }
    })
}

impl Watcher<'_> {
    fn follow(mut self) {
        let (mut look_at, mut has_exited) = (Instant::now(), false);
        let farewell = loop {
            // The exit is seen first, so that no letter from before it is missed.
            let farewell = self.read_letters();
            if has_exited || farewell.is_some() {
                break farewell;
            }
            if look_at <= Instant::now() {
                look_at = Instant::now() + self.observer.look();
                self.mind_attachment();
            }
            let pause = self.filling.as_mut().and_then(Filling::look);
            self.filling.take_if(|_| pause.is_none());
            let rest = look_at.saturating_duration_since(Instant::now());
            has_exited = self.wait(pause.map_or(rest, |pause| pause.min(rest)));
        };
        if self.awaits_attachment {
            say(format_args!(
                "nothing attached: the command started no Python that has ebbtide installed, so it \
                 ran without the store. {ADVICE}"
            ));
        }
        if self.awaits_raylet {
            say("--ray did nothing, since the command started no Ray node. For a cluster that is \
                 already running, put `ebbtide run --ray --` before each node's `ray start`.");
        }
        self.observer.finish();
        farewell.inspect(|letter| self.mailbox.answer(letter, b"!"));
    }

    /// Returns the program's last. It waits for the answer, so that we finish before it does.
    fn read_letters(&mut self) -> Option<Letter> {
        let mailbox = self.mailbox;
        for letter in std::iter::from_fn(|| mailbox.take()).take(MOST_LETTERS_AT_ONCE) {
            match letter.text.as_str() {
                QUESTION if letter.is_from_owner => {
                    mailbox.answer(&letter, &self.observer.live_loaders());
                }
                QUESTION => mailbox.answer(&letter, b"[]"),
                "exiting" if letter.pid == self.program.pid => return Some(letter),
                "exiting" => mailbox.answer(&letter, b"!"),
                "raylet" if letter.is_from_job => self.awaits_raylet = false,
                text if letter.is_from_job => {
                    self.awaits_attachment = false;
                    self.observer.take(text, letter.pid, letter.file);
                }
                _ => {}
            }
        }
        None
    }

    fn mind_attachment(&mut self) {
        if self.awaits_attachment && self.attachment_due_at.is_some_and(|at| at <= Instant::now()) {
            self.awaits_attachment = false;
            say(format_args!(
                "nothing attached in the first {} s. That is fine if the command starts Python \
                 later. If not: {ADVICE}",
                GRACE.as_secs()
            ));
        }
    }

    /// Until a letter comes, at most. Returns whether the program has exited.
    fn wait(&self, timeout: Duration) -> bool {
        let sources = [Some(self.mailbox.as_fd()), self.exit.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let timeout = if self.exit.is_some() { timeout } else { timeout.min(POLL) };
        let _ = rustix::event::poll(&mut sources, timeout.try_into().ok().as_ref());
        sources.get(1).map_or_else(|| !self.program.is_running(), |exit| !exit.revents().is_empty())
    }
}
