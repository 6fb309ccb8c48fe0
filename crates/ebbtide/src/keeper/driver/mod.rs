//! The keeper's system calls: one thread that polls sockets and feeds the core.

mod connection;
mod host;
mod private;
mod server;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use connection::{Connection, Door};
use host::{Files, Linux};
pub use private::become_private_keeper;
pub(crate) use private::{ORDERS_VARIABLE, Orders};
use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::Resource;
pub use server::Server;

use super::Config;
use super::core::{ClientId, Keeper, Millis};
use crate::Result;
use crate::error::Context;
use crate::protocol::Secret;
use crate::sys::process::ProcessId;
use crate::sys::{self, futex};
use crate::table::{KEEPER_WORD, MAX_MEMBERS};
use crate::units::millis;

const LISTENER: u64 = 0;
const PUNCHER: u64 = 1;
const STOP: u64 = 2;
const FIRST_CLIENT: ClientId = 3;

/// Beyond this, idle connections are closed. Their members stay, and dial again when they must.
const MAX_CONNECTIONS: usize = 4 * MAX_MEMBERS;
/// Descriptors kept free for reading `/proc` and the cgroup's files.
const SPARE_DESCRIPTORS: u64 = 32;

#[derive(Clone, Copy)]
enum Lifetime<'a> {
    /// Until this is readable.
    Until(BorrowedFd<'a>),
    /// Until nobody is connected and the job's root, if it has one, has exited.
    Job(Option<ProcessId>),
}

struct Driver<'a> {
    keeper: Keeper<'a, Linux>,
    door: Door<'a>,
    epoll: OwnedFd,
    listener: BorrowedFd<'a>,
    connections: BTreeMap<ClientId, Connection>,
    max_connections: usize,
    next_client: ClientId,
    started: Instant,
}

/// Keeps a new store until its lifetime ends.
fn keep(
    listener: BorrowedFd<'_>,
    config: Config,
    secret: Option<Secret>,
    lifetime: Lifetime<'_>,
) -> Result<()> {
    let files = Files::create(config)?;
    let _death_mark =
        futex::mark_at_death(files.words.clone(), KEEPER_WORD).context("start a thread")?;
    let host = Linux::new(&files)?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context("create an epoll instance")?;
    let stop = if let Lifetime::Until(stop) = lifetime { Some((stop, STOP)) } else { None };
    for (fd, key) in [(listener, LISTENER), (host.punch_signal(), PUNCHER)].into_iter().chain(stop)
    {
        watch(&epoll, fd, key).context("watch a descriptor")?;
    }
    let mut driver = Driver {
        keeper: Keeper::new(
            host,
            files.table(),
            config,
            files.welcome.arena_bytes,
            sys::page_bytes(),
        ),
        door: Door { files: &files, secret },
        epoll,
        listener,
        connections: BTreeMap::new(),
        max_connections: connection_limit(),
        next_client: FIRST_CLIENT,
        started: Instant::now(),
    };
    driver.run(lifetime)
}

fn watch(epoll: &OwnedFd, fd: BorrowedFd<'_>, key: u64) -> Result<(), Errno> {
    epoll::add(epoll, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
}

fn connection_limit() -> usize {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, limit);
    let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    descriptors.saturating_sub(SPARE_DESCRIPTORS).clamp(4, MAX_CONNECTIONS as u64) as usize
}

impl Driver<'_> {
    fn now(&self) -> Millis {
        millis(self.started.elapsed())
    }

    fn run(&mut self, lifetime: Lifetime<'_>) -> Result<()> {
        let mut events = Vec::with_capacity(256);
        loop {
            let pause = Duration::from_millis(self.keeper.next_tick().saturating_sub(self.now()));
            let buffer = rustix::buffer::spare_capacity(&mut events);
            match epoll::wait(&self.epoll, buffer, Timespec::try_from(pause).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error).context("wait for requests"),
            }
            let had_clients = !self.connections.is_empty();
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP => return Ok(()),
                    LISTENER => self.accept(),
                    PUNCHER => self.finish_punches(),
                    client => self.read(client),
                }
                self.send_replies();
            }
            let is_due = self.now() >= self.keeper.next_tick();
            if is_due {
                self.keeper.tick(self.now());
                self.send_replies();
            }
            if (is_due || had_clients) && self.is_over(lifetime) {
                return Ok(());
            }
        }
    }

    fn is_over(&mut self, lifetime: Lifetime<'_>) -> bool {
        let Lifetime::Job(root) = lifetime else { return false };
        let now = self.now();
        self.connections.retain(|_, connection| !connection.has_stalled(now));
        if !self.connections.is_empty() || root.is_some_and(|root| root.is_running()) {
            return false;
        }
        self.keeper.probe();
        self.accept();
        self.connections.is_empty() && self.keeper.member_count() == 0
    }

    fn accept(&mut self) {
        let Ok(socket) = rustix::net::accept_with(self.listener, sys::socket::FLAGS) else {
            return;
        };
        if self.connections.len() >= self.max_connections {
            let idle = self.connections.iter().filter_map(|(id, c)| Some((c.idle_since()?, *id)));
            let Some((_, longest_idle)) = idle.min() else { return };
            self.close(longest_idle);
        }
        let client = self.next_client;
        self.next_client += 1;
        if watch(&self.epoll, socket.as_fd(), client).is_ok() {
            self.connections.extend(self.door.admit(socket, self.now()).map(|c| (client, c)));
        }
    }

    fn read(&mut self, client: ClientId) {
        let now = self.now();
        match self.connections.get_mut(&client).map(|connection| connection.read(&self.door, now)) {
            Some(Ok(Some(request))) => self.keeper.handle(now, client, request),
            Some(Err(_)) => self.close(client),
            Some(Ok(None)) | None => {}
        }
    }

    fn finish_punches(&mut self) {
        for punch in self.keeper.host.finished_punches() {
            self.keeper.punched(self.now(), punch);
        }
    }

    fn send_replies(&mut self) {
        for (client, reply) in std::mem::take(&mut self.keeper.replies) {
            if self.connections.get_mut(&client).is_some_and(|c| c.answer(reply).is_err()) {
                self.close(client);
            }
        }
    }

    fn close(&mut self, client: ClientId) {
        self.connections.remove(&client);
        self.keeper.disconnected(client);
    }
}
