//! `run`: start the store, set the environment, and become the program.
//!
//! With no process in between, the program has the terminal, the signals and the exit status
//! exactly as if it had been started directly.

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use ebbtide::internal::{
    JOB_VARIABLE, Job, Launcher, Patience, ProcessId, SOCKET_VARIABLE, run_detached,
};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags};

use crate::arguments::Settings;
use crate::{Failure, say};

/// Switches on the Python package's start-up hook. Its value is where the hook reports to.
const RUN_VARIABLE: &str = "EBBTIDE_RUN";
/// How often to look for the program's exit on a kernel without pidfds.
const EXIT_POLL: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

pub(crate) fn run(
    settings: &Settings,
    command: &[OsString],
    launcher: &Launcher,
) -> Result<(), Failure> {
    let (program, arguments) =
        command.split_first().ok_or(Failure::BadInput("no command given".into()))?;
    let job = Job::new(settings.config())?;
    match Job::chosen_address() {
        Some(address) if settings.are_given() => {
            return Err(Failure::BadInput(format!(
                "--limit and --retain are for a private store, but {SOCKET_VARIABLE} names the one at \
                 {address}. Unset it, or drop the flags."
            )));
        }
        Some(_) => {}
        None => drop(job.connect(launcher, Patience::of(Duration::ZERO))?),
    }
    let watcher = job.address().to_string().replace('@', "") + "-run";
    // The notice is a courtesy, and no reason to hold the program back.
    let _ = watch_for_attachment(&watcher);
    let source = Command::new(program)
        .args(arguments)
        .env(JOB_VARIABLE, job.to_string())
        .env(RUN_VARIABLE, &watcher)
        .exec();
    let _ = dismiss(&watcher);
    Err(Failure::Exec { program: program.clone(), source })
}

/// Leaves behind a process that ends with the first report from Python, or else speaks up when
/// the program exits.
fn watch_for_attachment(name: &str) -> io::Result<()> {
    let reports = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    reports.set_nonblocking(true)?;
    let (program, pid) = (ProcessId::current(), rustix::process::getpid());
    run_detached(&[reports.as_fd(), io::stderr().as_fd()], || {
        let _ = rustix::thread::set_name(c"ebbtide-watch");
        if !is_attached_before_exit(&reports, program, pid) {
            say(
                "nothing attached: the command started no Python that has ebbtide installed, so it ran without the store. \
                 Run `pip install ebbtide` in the program's environment.",
            );
        }
    })
}

fn is_attached_before_exit(reports: &UnixDatagram, program: ProcessId, pid: Pid) -> bool {
    let exit = rustix::process::pidfd_open(pid, PidfdFlags::empty()).ok();
    let sources = [Some(reports.as_fd()), exit.as_ref().map(AsFd::as_fd)];
    let mut sources: Vec<_> =
        sources.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
    loop {
        let has_exited =
            sources.get(1).map_or_else(|| !program.is_running(), |exit| !exit.revents().is_empty());
        if reports.recv(&mut [0]).is_ok() {
            return true;
        }
        if has_exited {
            return false;
        }
        let _ = rustix::event::poll(&mut sources, exit.is_none().then_some(&EXIT_POLL));
    }
}

fn dismiss(watcher: &str) -> io::Result<usize> {
    UnixDatagram::unbound()?.send_to_addr(b"!", &SocketAddr::from_abstract_name(watcher)?)
}
