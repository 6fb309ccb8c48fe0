//! The holder: two processes with one table of descriptors. The child serves, and the parent
//! waits to replace it. If the parent dies, the child takes its place and makes a new child.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ebbtide::internal::ProcessId;
use ebbtide_preload::shm::names::{HOLDER_NAME, JobId};
use ebbtide_preload::shm::wire::{self, Attached, Request};
use ebbtide_preload::sys::peer;
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::SocketFlags;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};

use super::files::{self, Files};
use super::folder::Folder;
use super::largest::Largest;
use super::life::Life;
use super::room::{Growth, Room};
use super::{leftovers, sys};
use crate::output::say;

const TICK: Duration = Duration::from_millis(100);
const TICK_NEAR_THE_END: Duration = Duration::from_millis(15);
/// How many descriptors below the files' are kept free of connections.
const SPARE_DESCRIPTORS: usize = 96;

pub(super) struct Job {
    pub id: JobId,
    pub key: u64,
    pub main: ProcessId,
    pub folder: Folder,
    /// `/dev/shm`, or its stand-in.
    pub root: PathBuf,
    pub has_dev_shm: bool,
    pub wants_summary: bool,
    /// A container's init may end, and take the holder with it, as soon as the program has.
    pub is_child_of_init: bool,
    pub listener: OwnedFd,
    /// `root`, with the job's byte locked.
    pub top: OwnedFd,
}

impl Job {
    pub(super) fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.listener.as_fd(), self.top.as_fd(), self.folder.lock.as_fd()]
    }
}

/// Returns when the job has ended and its files have gone.
pub(super) fn run(job: &Job) {
    let _ = rustix::thread::set_name(HOLDER_NAME);
    sys::set_up_signals();
    let limit = process::getrlimit(Resource::Nofile).maximum;
    let _ = process::setrlimit(Resource::Nofile, Rlimit { current: limit, maximum: limit });
    loop {
        let parent = process::getpid();
        let twin = sys::fork_twin();
        let is_done = match twin {
            Ok(Some(child)) => has_finished(child),
            // With no room for a second process, one is better than none.
            _ => serve(job, twin.is_ok().then_some(parent), limit.unwrap_or(u64::MAX)),
        };
        if is_done {
            return;
        }
    }
}

fn has_finished(child: Pid) -> bool {
    loop {
        match process::waitpid(Some(child), WaitOptions::UNTRACED) {
            Ok(Some((_, status))) if status.stopped() => {
                _ = process::kill_process(child, Signal::CONT)
            }
            Ok(Some((_, status))) => return status.exited(),
            Ok(None) | Err(Errno::INTR) => {}
            Err(_) => return true,
        }
    }
}

/// Whether it has finished, as opposed to having lost `parent`.
fn serve(job: &Job, parent: Option<Pid>, descriptor_limit: u64) -> bool {
    let Ok(inherited) = sys::inherit(&job.descriptors()) else { return true };
    // Without it, only programs that have the library can open the files.
    let _ = job.folder.lead_here();
    let mut holder = Holder {
        job,
        files: Files::inherit(&job.folder, inherited, descriptor_limit),
        life: Life::new(job.id, job.main, &job.folder.path),
        room: Room::default(),
        largest: job.wants_summary.then(Largest::default),
        connections: Vec::new(),
        next_look: Instant::now(),
        has_settled: false,
    };
    holder.release_nameless(true);
    loop {
        holder.answer_requests();
        if Instant::now() < holder.next_look {
            continue;
        }
        if parent.is_some() && process::getppid() != parent {
            // The next child finds it all in the table of descriptors.
            std::mem::forget(holder);
            return false;
        }
        if holder.look() {
            let _ = std::fs::remove_dir_all(&job.folder.path);
            return true;
        }
    }
}

struct Connection {
    socket: OwnedFd,
    /// Granted, and perhaps not yet backed.
    backing_bytes: u64,
    /// The file that it was allowed to make longer, and perhaps has not yet.
    sizing: Option<u128>,
}

struct Holder<'a> {
    job: &'a Job,
    files: Files<'a>,
    life: Life,
    room: Room,
    largest: Option<Largest>,
    connections: Vec<Connection>,
    next_look: Instant,
    has_settled: bool,
}

impl Holder<'_> {
    /// Waits for some, but not past the next look.
    fn answer_requests(&mut self) {
        let sockets = self.connections.iter().map(|connection| &connection.socket);
        let sources = sockets.chain([&self.job.listener]).chain(&self.files.changes);
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::new(source, PollFlags::IN)).collect();
        let timeout = Timespec::try_from(self.next_look.saturating_duration_since(Instant::now()));
        let _ = rustix::event::poll(&mut sources, timeout.ok().as_ref());
        let ready: Vec<_> = sources.iter().map(|source| !source.revents().is_empty()).collect();

        for index in (0..self.connections.len()).rev().filter(|index| ready[*index]) {
            let connection = self.connections.remove(index);
            self.attend(connection);
        }
        if let Ok(socket) = rustix::net::accept_with(&self.job.listener, SocketFlags::NONBLOCK) {
            self.attend(Connection { socket, backing_bytes: 0, sizing: None });
        }
        // Anyone can connect and say nothing. A process of the job that is dropped asks again.
        let most = usize::try_from(self.files.first_number).unwrap_or(0);
        if self.connections.len() > most.saturating_sub(SPARE_DESCRIPTORS).max(8) {
            self.connections.remove(0);
        }
        self.release_nameless(false);
    }

    fn attend(&mut self, connection: Connection) {
        let (words, attached) = match wire::receive(connection.socket.as_fd()) {
            Ok(message) => message,
            Err(Errno::AGAIN) => return self.connections.push(connection),
            Err(_) => return,
        };
        let socket = connection.socket.as_fd();
        let pid =
            peer::of(socket).ok().and_then(|peer| peer.pid.try_into().ok()).filter(|pid| *pid != 0);
        let request = Request::decode(words, self.job.key);
        let reply =
            request.ok_or(Errno::PERM).and_then(|request| self.answer(request, &attached, pid));
        let found = match request {
            Some(Request::Find(token)) => self.files.get(token).filter(|_| reply.is_ok()),
            _ => None,
        };
        let found: Vec<_> =
            found.iter().flat_map(|held| [held.file.as_fd(), held.marker.as_fd()]).collect();
        if wire::send(socket, wire::encode_reply(reply), &found).and(reply).is_ok()
            && let Some(Request::Admit { bytes, is_backing }) = request
        {
            self.connections.push(match is_backing {
                true => Connection { backing_bytes: bytes, ..connection },
                false => {
                    let label = attached.first().and_then(|file| files::label_of(file.as_fd()));
                    Connection { sizing: label.map(|(id, _)| id.token), ..connection }
                }
            });
        }
    }

    fn answer(
        &mut self,
        request: Request,
        attached: &Attached,
        pid: Option<u32>,
    ) -> Result<[u64; 2]> {
        match (request, attached.as_slice()) {
            (Request::Hold, [file, marker]) => {
                let id = self.files.hold(file.as_fd(), marker.as_fd())?;
                self.largest.iter_mut().for_each(|largest| largest.note_new(id.token, pid));
            }
            (Request::Find(token), []) => _ = self.files.get(token).ok_or(Errno::NOENT)?,
            (Request::Admit { bytes, is_backing }, [file]) => {
                self.admit(file.as_fd(), bytes, is_backing, pid)?
            }
            (Request::Room, []) => {
                self.release_nameless(self.files.has_unwatched());
                let room = Room::of(pid);
                return Ok([room.capacity_bytes, room.free_bytes]);
            }
            (Request::Started, []) if pid == Some(self.job.main.pid) => self.life.note_start(),
            (Request::Replacing, []) if pid == Some(self.job.main.pid) => {
                self.life.note_replacing()
            }
            (Request::Exiting(status), []) if pid == Some(self.job.main.pid) => {
                self.note_exit(status)
            }
            _ => return Err(Errno::INVAL),
        }
        Ok([0, 0])
    }

    fn admit(
        &mut self,
        file: BorrowedFd,
        bytes: u64,
        is_backing: bool,
        pid: Option<u32>,
    ) -> Result<()> {
        let backing_bytes =
            self.connections.iter().map(|connection| connection.backing_bytes).sum();
        let label = files::label_of(file);
        // One that has no name is beyond measuring later.
        let token = label.as_ref().map(|(id, _)| id.token);
        let token = token.filter(|token| self.files.get(*token).is_some());
        let growth = if is_backing { Growth::Backed } else { Growth::Sparse(token) };
        self.room.admit(pid, growth, bytes, backing_bytes).or_else(|_| {
            self.release_nameless(self.files.has_unwatched());
            self.room.tighten(|token| {
                let is_settled = self.connections.iter().all(|other| other.sizing != Some(token));
                is_settled.then(|| self.files.get(token).map_or(0, files::Held::hole_bytes))
            });
            self.room.admit(pid, growth, bytes, backing_bytes)
        })?;
        if let Some((largest, (id, name))) = self.largest.as_mut().zip(label) {
            let path = self
                .files
                .get(id.token)
                .map_or_else(|| self.job.root.join(name), files::Held::path);
            let backed_bytes = rustix::fs::fstat(file)?.st_blocks.unsigned_abs() * 512;
            largest.note_size(id.token, path, backed_bytes.saturating_add(bytes), pid);
        }
        Ok(())
    }

    fn release_nameless(&mut self, look_at_all: bool) {
        for held in self.files.release_nameless(look_at_all) {
            self.room.forget(held.id.token);
            self.largest.iter_mut().for_each(|largest| largest.note_last_look(&held));
        }
    }

    /// The program waits meanwhile, so what is said here comes before its end.
    fn note_exit(&mut self, status: u8) {
        self.life.note_exit(status);
        self.next_look = Instant::now() + TICK_NEAR_THE_END / 4;
        self.summarise();
        // The kernel is about to kill every other process, and us.
        if self.job.main.pid == 1 {
            return self.settle(true);
        }
        // So that the next command finds ordinary files. Any doubt waits for the job's end.
        if self.files.all().len() > 0 && self.keeps_leftovers() && self.life.is_main_alone() {
            match self.job.is_child_of_init {
                true => self.settle(false),
                false => leftovers::move_to_tmpfs(&self.files, &self.job.root, false),
            }
        }
    }

    fn summarise(&mut self) {
        self.release_nameless(true);
        if let Some(mut largest) = self.largest.take() {
            self.files.all().for_each(|held| largest.note_last_look(held));
            largest.print();
        }
    }

    /// Whether there is nothing more to do.
    fn look(&mut self) -> bool {
        self.release_nameless(self.files.has_unwatched());
        self.files.tidy();
        let mut tick = TICK;
        if self.life.is_main_running() {
            tick = if self.life.has_exited() { TICK_NEAR_THE_END } else { TICK };
        } else if !self.has_settled {
            self.summarise();
            if self.life.have_all_gone() {
                self.settle(false);
                self.has_settled = true;
            } else if self.life.is_ending() {
                tick = TICK_NEAR_THE_END;
            } else if self.life.has_left_daemons() {
                fall_silent();
            }
        }
        self.next_look = Instant::now() + tick;
        self.has_settled && (self.files.all().len() == 0 || !self.keeps_leftovers())
    }

    fn keeps_leftovers(&self) -> bool {
        self.job.has_dev_shm && !self.life.was_killed()
    }

    fn settle(&mut self, is_last_chance: bool) {
        let Job { id, root, top, .. } = self.job;
        leftovers::remove_own(*id, root, top.as_fd(), true);
        self.release_nameless(true);
        if self.keeps_leftovers() {
            leftovers::move_to_tmpfs(&self.files, root, is_last_chance);
            self.release_nameless(true);
        }
        if self.files.all().len() > 0 {
            let left = leftovers::described(&self.files);
            let why_removed = match () {
                () if self.life.was_killed() => Some("the job was killed"),
                () if !self.job.has_dev_shm => Some("there is no /dev/shm to leave them in"),
                () if is_last_chance => {
                    Some("the real /dev/shm has no room, and the container ends")
                }
                () => None,
            };
            match why_removed {
                Some(why) => {
                    leftovers::remove_own(*id, root, top.as_fd(), false);
                    say(format_args!("removed what the job left, because {why}: {left}."));
                }
                None => say(format_args!(
                    "the job left {left}, beyond what the real /dev/shm could take. They stay in \
                     memory until they are removed, or pid {} and its parent are killed.",
                    std::process::id()
                )),
            }
        }
        fall_silent();
    }
}

/// Whoever reads the job's output waits for all its writers to close it.
fn fall_silent() {
    if let Ok(plug) = rustix::fs::open("/", rustix::fs::OFlags::PATH, rustix::fs::Mode::empty()) {
        let _ = rustix::stdio::dup2_stderr(plug);
    }
}
