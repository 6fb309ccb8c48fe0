//! One store, kept by one thread that polls its sockets and feeds the core.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{Timespec, epoll};
use rustix::io::Errno;
use rustix::process::Resource;

use super::connection::{Closed, Connection, Door};
use super::host::{Files, Linux};
use super::journal::Journal;
use super::lease::Lease;
use crate::error::Context;
use crate::keeper::Config;
use crate::keeper::core::{ClientId, Keeper, Millis};
use crate::protocol::Secret;
use crate::sys::process::ProcessId;
use crate::sys::{self, SpillFile, futex};
use crate::table::{KEEPER_WORD, MAX_MEMBERS};
use crate::units::{millis, to_usize};
use crate::{Error, Result, Size};

const LISTENER: u64 = 0;
const FINISHED: u64 = 1;
const STOP: u64 = 2;
const BELL: u64 = 3;
const FIRST_CLIENT: ClientId = 4;

/// Beyond this, idle connections are closed. Their members stay, and dial again when they must.
const MAX_CONNECTIONS: usize = 4 * MAX_MEMBERS;
/// Descriptors kept free for reading `/proc` and the cgroup's files.
const SPARE_DESCRIPTORS: u64 = 32;
const LAST_TRANSFERS_TIMEOUT: Duration = Duration::from_secs(2);
/// Punching can take a second for each GiB. Kubernetes kills a process 30 s after its SIGTERM.
pub(super) const WIND_UP_TIMEOUT: Duration = Duration::from_secs(25);

#[derive(Clone, Copy)]
pub(super) enum Lifetime<'a> {
    /// Until this is readable.
    Until(BorrowedFd<'a>),
    /// Until nobody is connected and the job's root, if it has one, has exited.
    Job(Option<ProcessId>),
    /// Until the lease ends, or the tenant trespasses.
    Tenant(&'a Lease),
}

struct Driver<'a> {
    keeper: Keeper<'a, Linux>,
    door: Door<'a>,
    journal: Journal,
    epoll: OwnedFd,
    listener: BorrowedFd<'a>,
    connections: BTreeMap<ClientId, Connection>,
    /// Closed, but still counted until the other end has read or closed too.
    lingering: Vec<OwnedFd>,
    max_connections: usize,
    next_client: ClientId,
    started: Instant,
}

/// Keeps a new store until its lifetime ends.
pub(super) fn keep(
    listener: BorrowedFd<'_>,
    config: &Config,
    secret: Option<Secret>,
    lifetime: Lifetime<'_>,
) -> Result<()> {
    keep_in(Files::create(config)?, listener, config, secret, lifetime)
}

pub(super) fn keep_in(
    files: Files,
    listener: BorrowedFd<'_>,
    config: &Config,
    secret: Option<Secret>,
    lifetime: Lifetime<'_>,
) -> Result<()> {
    let death_mark =
        futex::mark_at_death(files.words.clone(), KEEPER_WORD).context("start a thread")?;
    let host = Linux::new(&files)?;
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).context("create an epoll instance")?;
    let news = match lifetime {
        Lifetime::Until(stop) => Some((stop, STOP)),
        Lifetime::Tenant(lease) => Some((lease.bell.as_fd(), BELL)),
        Lifetime::Job(_) => None,
    };
    for (fd, key) in [(listener, LISTENER), (host.bell(), FINISHED)].into_iter().chain(news) {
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
        door: Door { files: &files, secret, users: Vec::new(), node: None },
        journal: Journal::new("the store".into()),
        epoll,
        listener,
        connections: BTreeMap::new(),
        lingering: Vec::new(),
        max_connections: connection_limit(1, 1),
        next_client: FIRST_CLIENT,
        started: Instant::now(),
    };
    driver.keeper.adapt_to(files.abilities);
    if files.spill.is_some() {
        driver.keeper.enable_spilling(SpillFile::max_bytes());
        driver.keeper.set_spill_limit(config.spill_limit_bytes);
    }
    let mut has_terms = true;
    if let Lifetime::Tenant(lease) = lifetime {
        driver.journal.subject = format!("tenant {}", lease.name);
        driver.started = lease.started;
        driver.keeper.become_tenant(&lease.name, lease.open_share());
        has_terms = driver.read_lease(lease);
    }
    if !files.abilities.punches_holes {
        let subject = &driver.journal.subject;
        tracing::warn!(
            "{subject} keeps its peak: this kernel or sandbox punches no holes in files"
        );
    }
    let outcome = if has_terms { driver.run(lifetime) } else { Ok(()) };
    // First, so that a member that misses an object also finds the reason.
    drop(death_mark);
    let kept = Size(driver.wind_up());
    if outcome.is_ok() {
        let subject = &driver.journal.subject;
        match driver.keeper.count_members() {
            0 => tracing::info!("{subject} has stopped"),
            count => tracing::info!(
                "{subject} has stopped, leaving {kept} to {count} connected processes"
            ),
        }
    }
    outcome
}

fn watch(epoll: &OwnedFd, fd: BorrowedFd<'_>, key: u64) -> Result<(), Errno> {
    epoll::add(epoll, fd, epoll::EventData::new_u64(key), epoll::EventFlags::IN)
}

/// For each of this many stores, if a connection counts as `descriptors_each`.
pub(super) fn connection_limit(stores: u64, descriptors_each: u64) -> usize {
    let mut limit = rustix::process::getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = rustix::process::setrlimit(Resource::Nofile, limit);
    let descriptors = rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let connections = (descriptors / stores).saturating_sub(SPARE_DESCRIPTORS) / descriptors_each;
    to_usize(connections).clamp(4, MAX_CONNECTIONS)
}

impl Driver<'_> {
    fn now(&self) -> Millis {
        millis(self.started.elapsed())
    }

    fn run(&mut self, lifetime: Lifetime<'_>) -> Result<()> {
        let mut events = Vec::<epoll::Event>::with_capacity(256);
        loop {
            let pause = Duration::from_millis(self.keeper.next_tick().saturating_sub(self.now()));
            let buffer = rustix::buffer::spare_capacity(&mut events);
            match epoll::wait(&self.epoll, buffer, Timespec::try_from(pause).ok().as_ref()) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error).context("wait for requests"),
            }
            let had_clients = !self.connections.is_empty();
            // First, so that a request made after a reload meets the new terms.
            let was_rung = events.iter().any(|event| event.data.u64() == BELL);
            if let Lifetime::Tenant(lease) = lifetime
                && was_rung
                && !self.read_lease(lease)
            {
                return Ok(());
            }
            for event in events.drain(..) {
                match event.data.u64() {
                    STOP => return Ok(()),
                    BELL => {}
                    LISTENER => self.accept(),
                    FINISHED => self.finish_work(),
                    client => self.read(client),
                }
                self.send_replies();
            }
            let is_due = was_rung || self.now() >= self.keeper.next_tick();
            if is_due {
                self.keeper.tick(self.now());
                self.send_replies();
                self.end_lingering();
            }
            if let Some(bytes) = self.keeper.trespass_bytes {
                let why = format!("it touched {} that it was not granted", Size(bytes));
                return Err(Error::AccessDenied(why));
            }
            if (is_due || had_clients) && self.is_over(lifetime) {
                return Ok(());
            }
        }
    }

    /// Members keep the files alive, so what they can no longer reach is punched out.
    /// Returns the size of the rest.
    fn wind_up(&mut self) -> u64 {
        self.connections.clear();
        self.keeper.stop_serving();
        self.await_host(LAST_TRANSFERS_TIMEOUT);
        let kept_bytes = self.keeper.wind_up();
        self.await_host(WIND_UP_TIMEOUT);
        kept_bytes
    }

    fn await_host(&mut self, timeout: Duration) {
        let began = Instant::now();
        while self.keeper.awaits_host()
            && let Some(left) = timeout.checked_sub(began.elapsed())
        {
            let _ = sys::socket::wait_readable(self.keeper.host().bell(), left);
            self.finish_work();
        }
    }

    /// Takes on the tenant's current terms, and returns whether it still has any.
    fn read_lease(&mut self, lease: &Lease) -> bool {
        lease.bell.silence();
        let Some(terms) = lease.terms() else { return false };
        self.keeper.set_terms(terms.quota, terms.node.config.retain);
        self.door.node = Some(terms.node);
        self.keeper.set_spill_limit(terms.spill_limit_bytes);
        (self.door.users, self.max_connections) = (terms.users, terms.max_connections);
        while self.connections.len() > self.max_connections && self.close_longest_idle() {}
        true
    }

    fn is_over(&mut self, lifetime: Lifetime<'_>) -> bool {
        let Lifetime::Job(root) = lifetime else { return false };
        let now = self.now();
        self.connections.retain(|_, connection| !connection.has_stalled(now));
        if !self.connections.is_empty() || root.is_some_and(|root| root.is_running()) {
            return false;
        }
        let has_members = self.keeper.count_members() > 0;
        self.accept();
        self.connections.is_empty() && !has_members
    }

    fn accept(&mut self) {
        let Ok(socket) = rustix::net::accept_with(self.listener, sys::socket::FLAGS) else {
            return;
        };
        let is_full = |driver: &Self| {
            driver.connections.len() + driver.lingering.len() >= driver.max_connections
        };
        if is_full(self) {
            self.end_lingering();
        }
        if is_full(self) && (!self.close_longest_idle() || is_full(self)) {
            return;
        }
        let client = self.next_client;
        self.next_client += 1;
        if watch(&self.epoll, socket.as_fd(), client).is_ok() {
            match self.door.admit(socket, self.now()) {
                Ok(connection) => _ = self.connections.insert(client, connection),
                Err(closed) => self.note(closed),
            }
        }
    }

    fn note(&mut self, Closed(refusal): Closed) {
        if let Some(refusal) = refusal {
            self.keeper.note_refusal();
            self.journal.refused(self.now(), &refusal);
        }
    }

    fn end_lingering(&mut self) {
        self.lingering.retain(|socket| sys::socket::has_unread(socket.as_fd()));
    }

    fn close_longest_idle(&mut self) -> bool {
        let idle = self.connections.iter().filter_map(|(id, c)| Some((c.idle_since()?, *id)));
        idle.min().map(|(_, client)| self.close(client)).is_some()
    }

    fn read(&mut self, client: ClientId) {
        let now = self.now();
        match self.connections.get_mut(&client).map(|connection| connection.read(&self.door, now)) {
            Some(Ok(Some(request))) => self.keeper.handle(now, client, request),
            Some(Err(closed)) => {
                self.note(closed);
                self.close(client);
            }
            Some(Ok(None)) | None => {}
        }
    }

    fn finish_work(&mut self) {
        let (punches, transfers) = self.keeper.host().finished();
        for punch in punches {
            self.journal.punched(self.now(), &punch);
            self.keeper.punched(self.now(), punch);
        }
        for (transfer, outcome) in transfers {
            if let Some(fault) = self.keeper.transferred(self.now(), transfer.clone(), outcome) {
                self.journal.transfer_failed(self.now(), &transfer, fault);
            }
        }
    }

    fn send_replies(&mut self) {
        for (client, reply) in std::mem::take(self.keeper.replies()) {
            self.journal.replied(self.now(), &reply);
            match self.connections.get_mut(&client).map(|connection| connection.answer(reply)) {
                Some(Ok(Some(unsent))) => self.keeper.replies().push((client, unsent)),
                Some(Err(_)) => self.close(client),
                Some(Ok(None)) | None => {}
            }
        }
    }

    fn close(&mut self, client: ClientId) {
        if let Some(socket) = self.connections.remove(&client).and_then(Connection::close) {
            let _ = epoll::delete(&self.epoll, &socket);
            self.lingering.push(socket);
        }
        self.keeper.disconnected(client);
    }
}
