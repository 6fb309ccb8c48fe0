//! A process's membership of one store: the parts that make it up, and the lock over them.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use ebbtide_memory::Headroom;

use super::exposures::Exposures;
use super::holdings::Holdings;
use super::job::Job;
use super::link::{Failure, Files, Link, silent_keeper, unexpected};
use super::links::{CALL_TRIES, Links};
use super::locator::Locator;
use super::mappings::{Mappings, Side};
use super::member::{Member, left_out_by_fork};
use super::pins::Pins;
use super::pool::Pool;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::protocol::{Address, Payer, Reply, Request, Welcome};
use crate::sys::{GrowingWords, Mapping, futex};
use crate::table::{MemberId, ObjectId, Shared, Slot, Table};
use crate::{Error, Result};

/// There is one for each store that a process uses. Every ref and view keeps it alive.
#[derive(Debug)]
pub struct Session {
    pub(crate) welcome: Welcome,
    pub(crate) job: Job,
    pub(super) address: Address,
    pub(super) words: GrowingWords,
    pub(super) parts: Mutex<Parts>,
}

/// All that changes, behind one lock that `fork` takes. It is never held across a wait.
#[derive(Debug)]
pub(crate) struct Parts {
    /// `None` in a child for which no member record could be had. Before `links`, so that a
    /// keeper that sees them close finds us gone.
    pub(super) member: Option<Member>,
    pub(super) links: Links,
    pub(super) files: Arc<Files>,
    pub(super) mappings: Mappings,
    pub(super) holdings: Holdings,
    pub(super) pool: Pool,
    pub(super) headroom: Option<HeadroomReading>,
    pub exposures: Exposures,
    pub pins: Pins,
    /// Held for as long as the session lasts.
    pub job_scope: Option<ObjectId>,
    /// How many forks separate this process from the one that connected.
    pub lineage: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadroomReading {
    pub at: Instant,
    pub arena_backed_bytes: u64,
    pub headroom: Headroom,
    pub payer: Payer,
}

impl Parts {
    pub(super) fn new(member: Member, links: Links, files: Files) -> Self {
        Self {
            member: Some(member),
            links,
            files: files.into(),
            mappings: Mappings::default(),
            holdings: Holdings::default(),
            pool: Pool::default(),
            headroom: None,
            exposures: Exposures::default(),
            pins: Pins::default(),
            job_scope: None,
            lineage: 0,
        }
    }

    #[inline]
    pub(crate) fn member_id(&self) -> Result<MemberId> {
        self.member.as_ref().map(|member| member.id).ok_or_else(left_out_by_fork)
    }

    /// The exposures, and the arena to remap them from, unless the program has closed it.
    pub(crate) fn exposures_and_arena(&mut self) -> (&mut Exposures, Option<BorrowedFd<'_>>) {
        (&mut self.exposures, self.files.arena.get().ok())
    }

    /// Takes the pages at `start` off the list, and puts their mapping right for the next use.
    pub(crate) fn end_exposure(&mut self, start: u64) {
        if let Some(pages) = self.exposures.pages.remove(&start)
            && !pages.is_shared()
            && !pages.make_shared(self.files.arena.get().ok())
        {
            self.mappings.discard(pages.mapping());
        }
    }
}

impl Session {
    /// Random, so a store that restarts at the same address is another store.
    #[inline]
    pub fn store_id(&self) -> u64 {
        self.welcome.store_id
    }

    /// Where the keeper listens.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Tells a forked child from its parent, with no system call.
    pub fn lineage(&self) -> u32 {
        self.lock().lineage
    }

    /// For another process. `holder_pid` is a member that will outlast its need of this.
    pub fn locator(&self, holder_pid: u32) -> Locator {
        Locator::new(self.welcome, &self.address, &self.lock().files, holder_pid)
    }

    /// Costs one load: the kernel marks the word when the keeper dies.
    #[inline]
    pub fn check_keeper(&self) -> Result<()> {
        match self.table().keeper_word().get() & futex::OWNER_DIED {
            0 => Ok(()),
            _ => Err(Error::keeper_died()),
        }
    }

    #[inline]
    pub(crate) fn table(&self) -> Table<'_> {
        Table::growing(&self.words, self.welcome.slots)
    }

    #[inline(always)]
    pub(crate) fn slot(&self, id: ObjectId) -> Result<Slot<'_>> {
        self.table().backed_slot(id.slot()).ok_or_else(|| self.why_no_slot(id))
    }

    #[cold]
    fn why_no_slot(&self, id: ObjectId) -> Error {
        if id.slot() < self.welcome.slots && self.table().slot(id.slot()).is_none() {
            let source = std::io::ErrorKind::OutOfMemory.into();
            return Error::System { action: "map the store's table (is `ulimit -v` set?)", source };
        }
        Error::object_gone()
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, Parts> {
        self.parts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once the keeper has failed to answer, a call with no time left fails at once, until it does.
    pub(crate) fn call(&self, request: &Request, deadline: Deadline<'_>) -> Result<Reply> {
        let next_postponed = || self.lock().links.take_postponed();
        while let Some(earlier) = next_postponed() {
            if !self.deliver(earlier, deadline) {
                return Err(silent_keeper());
            }
        }
        self.exchange(request, deadline)
    }

    /// For a request whose answer does not matter. If the keeper is stopped, it goes before the
    /// next call.
    pub(crate) fn post(&self, request: &Request) {
        self.deliver(request.clone(), Deadline::now());
    }

    fn deliver(&self, request: Request, deadline: Deadline<'_>) -> bool {
        let has_failed = self.exchange(&request, deadline).is_err();
        let links = &mut self.lock().links;
        let is_postponed = has_failed && links.is_keeper_silent();
        if is_postponed {
            links.postpone(request);
        }
        !is_postponed
    }

    fn exchange(&self, request: &Request, deadline: Deadline<'_>) -> Result<Reply> {
        for _ in 0..CALL_TRIES {
            self.check_responsive(deadline)?;
            let idle = self.lock().links.take();
            let mut link = match idle {
                Some(link) => link,
                None => self.redial(deadline)?.0,
            };
            match link.call(request, deadline) {
                Ok(reply) => {
                    self.lock().links.put_back(link);
                    return Ok(reply);
                }
                Err(Failure::HungUp) => {}
                Err(Failure::Silent) => {
                    self.lock().links.note_unanswered(link);
                    return Err(silent_keeper());
                }
                Err(Failure::Other(error)) => return Err(error),
            }
        }
        Err(Error::StoreGone(format!("the store at {} keeps hanging up", self.address)))
    }

    pub(crate) fn call_for_done(&self, request: &Request, deadline: Deadline<'_>) -> Result<bool> {
        match self.call(request, deadline)? {
            Reply::Done(done) => Ok(done),
            other => Err(unexpected(&other)),
        }
    }

    fn check_responsive(&self, deadline: Deadline<'_>) -> Result<()> {
        self.check_keeper()?;
        let is_in_vain = deadline.is_over() && self.lock().links.is_keeper_silent();
        if is_in_vain { Err(silent_keeper()) } else { Ok(()) }
    }

    fn redial(&self, deadline: Deadline<'_>) -> Result<(Link, Files)> {
        let mut unanswered = None;
        let dialled = Link::dial(&self.address, deadline, &mut unanswered);
        unanswered.into_iter().for_each(|link| self.lock().links.note_unanswered(link));
        match dialled? {
            same if same.welcome == self.welcome => same.into_membership(&self.address),
            _ => Err(Error::keeper_died()),
        }
    }

    /// The store's files, fetched again if the program has closed our descriptors.
    pub(crate) fn files(&self) -> Result<Arc<Files>> {
        let files = self.lock().files.clone();
        if files.arena.get().is_ok() && files.table.get().is_ok() {
            return Ok(files);
        }
        self.check_responsive(Deadline::now())?;
        let fresh = Arc::new(self.redial(Deadline::now())?.1);
        self.lock().files = fresh.clone();
        // The new descriptors may have the old numbers, which the old owners would then close.
        std::mem::forget(files);
        Ok(fresh)
    }

    /// A mapping that covers `range`, which is within the arena.
    pub(crate) fn map(&self, side: Side, range: &Range<u64>) -> Result<Arc<Mapping>> {
        let known = self.lock().mappings.find(side, range);
        if let Some(mapping) = known {
            return Ok(mapping);
        }
        let (files, arena_bytes) = (self.files()?, self.welcome.arena_bytes);
        let map = |arena| self.lock().mappings.map(side, range, arena, arena_bytes);
        files.arena.get().and_then(map).context("map the object (is `ulimit -v` set?)")
    }
}
