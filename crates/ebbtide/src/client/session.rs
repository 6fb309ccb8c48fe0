//! A process's membership of one store: its mappings, and its holds.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::allocate::Gauged;
use super::holdings::Holdings;
use super::link::{Files, Link};
use super::pin::Pinning;
use super::pool::Pool;
use super::requests::free_member_records;
use super::writable::Exposures;
use super::{Job, fork};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::guards::Guard;
use crate::protocol::{Address, Welcome};
use crate::sys::{self, GrowingWords, Mapping, Presence, futex};
use crate::table::{Hold, MAX_MEMBERS, MAX_SLOTS, MemberId, ObjectId, Shared, Slot, Table};
use crate::{Error, Full, Limit, Result};

/// There is one for each store that a process uses. Every ref and view keeps it alive.
#[derive(Debug)]
pub struct Session {
    pub(super) welcome: Welcome,
    pub(super) address: Address,
    pub(super) job: Job,
    /// Views point here, so code that ignores a read-only flag faults instead of writing.
    pub(super) readable: Mapping,
    pub(super) writable: Mapping,
    words: GrowingWords,
    local: Mutex<Local>,
}

#[derive(Debug)]
pub(super) struct Member {
    pub id: MemberId,
    pub presence: Presence,
}

/// All that changes, behind one lock that `fork` takes. It is never held across a wait.
#[derive(Debug)]
pub(super) struct Local {
    /// `None` in a child for which no member record could be had. Before `links`, so that a
    /// keeper that sees them close finds us gone.
    pub member: Option<Member>,
    pub holdings: Holdings,
    pub pool: Pool,
    pub exposures: Exposures,
    pub pinning: Pinning,
    /// Idle connections. Each waiting thread has one of its own.
    pub links: Vec<Link>,
    pub files: Arc<Files>,
    pub gauged: Option<Gauged>,
    /// Held for as long as the session lasts.
    pub job_scope: Option<ObjectId>,
    /// How many forks separate this process from the one that connected.
    pub lineage: u32,
}

impl Member {
    /// The caller keeps other threads from forking, or a child could inherit the lock.
    pub(super) fn enrol(table: Table<'_>, table_fd: BorrowedFd<'_>) -> Result<Self> {
        let mut is_backed = true;
        let free = table.free_members().map_while(|id| {
            is_backed = table.back_next_record(id, futex::back);
            is_backed.then_some(id.index())
        });
        let enrol = |index| MemberId::new(index).is_some_and(|id| table.enrol(id));
        let claimed =
            Presence::claim(table_fd, free, enrol).context("join the store through /proc")?;
        if !is_backed {
            return Err(Error::table_refused());
        }
        let member = claimed
            .and_then(|(index, presence)| Some(Self { id: MemberId::new(index)?, presence }));
        member.ok_or_else(|| Full::new(Limit::Members { count: MAX_MEMBERS - 1 }).into())
    }

    /// Makes the membership this process's own.
    pub(super) fn settle(&self, table: Table<'_>, label: &str) {
        // If this fails, children delay the keeper's noticing our death, and nothing worse.
        let _ = self.presence.set_inherited(false);
        table.describe(self.id, std::process::id(), label);
    }
}

impl Local {
    #[inline]
    pub(super) fn member_id(&self) -> Result<MemberId> {
        self.member
            .as_ref()
            .map(|member| member.id)
            .ok_or_else(|| Full::new(Limit::Fork { count: MAX_MEMBERS - 1 }).into())
    }
}

impl Session {
    /// Joins the store at `address`, or returns this process's session with it.
    pub fn open(address: &Address, job: Job, deadline: Deadline<'_>) -> Result<Arc<Self>> {
        let dialled = Link::dial(address, deadline)?;
        let (welcome, link) = (dialled.welcome, dialled.link);
        let files = dialled.files.ok_or_else(|| {
            Error::AccessDenied(match address {
                Address::Path(_) => format!(
                    "user {} is not among the uids of the tenant at {address}, and gets statistics only",
                    rustix::process::geteuid().as_raw()
                ),
                _ => format!("without its job's secret, {address} gives statistics only"),
            })
        })?;
        let session = fork::find_or_register(welcome.store_id, || {
            Self::join(address, job, welcome, link, files)
        })?;
        // Taken early, so that it is open as long as any of the job's processes is connected.
        // A failure now shows again when the scope is needed.
        match session.job_scope(deadline) {
            Err(Error::Interrupted) => Err(Error::Interrupted),
            _ => Ok(session),
        }
    }

    /// This process's session with a store, if it has one.
    pub fn find(store_id: u64) -> Option<Arc<Self>> {
        fork::find(store_id)
    }

    fn join(
        address: &Address,
        job: Job,
        welcome: Welcome,
        link: Link,
        files: Files,
    ) -> Result<Self> {
        let (arena_fd, table_fd) = (files.arena.get(), files.table.get());
        let (arena_fd, table_fd) =
            (arena_fd.context("use the arena")?, table_fd.context("use the table")?);
        let table_bytes = Table::word_count(welcome.slots.min(MAX_SLOTS)) as u64 * 8;
        let has_size =
            |fd, bytes| rustix::fs::fstat(fd).is_ok_and(|stat| stat.st_size as u64 == bytes);
        if welcome.slots > MAX_SLOTS
            || !has_size(arena_fd, welcome.arena_bytes)
            || !has_size(table_fd, table_bytes)
        {
            return Err(Error::Protocol("the store's files are not the size that it says".into()));
        }
        let mapping = "map the store (is `ulimit -v` set?)";
        let readable = Mapping::shared(arena_fd, welcome.arena_bytes, false).context(mapping)?;
        let writable = Mapping::shared(arena_fd, welcome.arena_bytes, true).context(mapping)?;
        let words = GrowingWords::map(
            table_fd,
            Table::first_word_count(welcome.slots) as u64 * 8,
            table_bytes,
        )
        .context(mapping)?;
        let table = Table::growing(&words, welcome.slots);
        let mut links = vec![link];
        free_member_records(table, |probe, deadline| {
            links.retain_mut(|link| link.call(probe, deadline).is_ok());
        });
        let member = Member::enrol(table, table_fd)?;
        member.settle(table, &sys::process::own_label());
        let local = Mutex::new(Local {
            member: Some(member),
            holdings: Holdings::default(),
            pool: Pool::default(),
            exposures: Exposures::default(),
            pinning: Pinning::default(),
            links,
            files: files.into(),
            gauged: None,
            job_scope: None,
            lineage: 0,
        });
        Ok(Self { welcome, address: address.clone(), job, readable, writable, words, local })
    }

    /// Random, so a store that restarts at the same address is another store.
    #[inline]
    pub fn store_id(&self) -> u64 {
        self.welcome.store_id
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    #[inline]
    pub(super) fn table(&self) -> Table<'_> {
        Table::growing(&self.words, self.welcome.slots)
    }

    #[inline]
    pub(super) fn slot(&self, id: ObjectId) -> Result<Slot<'_>> {
        self.table().backed_slot(id.slot()).ok_or_else(Error::object_gone)
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, Local> {
        self.local.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Costs one load: the kernel marks the word when the keeper dies.
    #[inline]
    pub fn check_keeper(&self) -> Result<()> {
        match self.table().keeper_word().get() & futex::OWNER_DIED {
            0 => Ok(()),
            _ => Err(Error::keeper_died()),
        }
    }

    /// Holds a sealed object.
    #[inline]
    pub(super) fn take(self: &Arc<Self>, id: ObjectId, hold: Hold) -> Result<Held> {
        let slot = self.slot(id)?;
        let mut local = self.lock();
        let member = local.member_id()?;
        if !slot.back_holds(member, futex::back) {
            return Err(Error::table_refused());
        }
        let holding = local.holdings.entry(id.slot());
        let is_held = match holding.has(hold) {
            true => slot.state().is_sealed(id.generation()),
            false => slot.take(member, hold, id.generation()),
        };
        if !is_held {
            return Err(Error::object_gone());
        }
        holding.add(hold);
        Ok(Held { session: self.clone(), id, hold })
    }

    #[inline]
    fn release(&self, local: &mut Local, id: ObjectId, hold: Hold) {
        let (Some(member), Some(slot)) = (&local.member, self.table().slot(id.slot())) else {
            return;
        };
        let holding = local.holdings.entry(id.slot());
        holding.remove(hold);
        if !holding.has(hold) || Guard::CountHolds.is_off() {
            slot.release(member.id, hold);
        }
        if holding.is_empty() && holding.recyclable_bytes > 0 {
            let was_sealed = slot.state().is_sealed(id.generation());
            local.pool.add(id, std::mem::take(&mut holding.recyclable_bytes), was_sealed);
        }
    }
}

/// One count of one hold, given up on drop. Never drop one with the session's lock held.
#[derive(Debug)]
pub(super) struct Held {
    pub session: Arc<Session>,
    pub id: ObjectId,
    pub hold: Hold,
}

impl Held {
    /// Counts the view hold that a successful claim has set.
    #[inline]
    pub(super) fn claimed(
        session: &Arc<Session>,
        local: &mut Local,
        id: ObjectId,
        block_bytes: u64,
    ) -> Self {
        let holding = local.holdings.entry(id.slot());
        holding.add(Hold::View);
        holding.recyclable_bytes = block_bytes;
        Self { session: session.clone(), id, hold: Hold::View }
    }

    /// Seals the draft that this holds, and returns a ref hold beside it.
    #[inline]
    pub(super) fn seal(&self, local: &mut Local) -> Result<Self> {
        self.session.slot(self.id)?.seal(local.member_id()?);
        local.holdings.entry(self.id.slot()).add(Hold::Ref);
        Ok(Self { session: self.session.clone(), id: self.id, hold: Hold::Ref })
    }

    /// As `seal` and then a drop, in one turn of the lock.
    #[inline]
    pub(super) fn turn_into_ref(&mut self) -> Result<()> {
        let mut local = self.session.lock();
        self.session.slot(self.id)?.seal(local.member_id()?);
        local.holdings.entry(self.id.slot()).add(Hold::Ref);
        self.session.release(&mut local, self.id, self.hold);
        self.hold = Hold::Ref;
        Ok(())
    }
}

impl Clone for Held {
    fn clone(&self) -> Self {
        self.session.lock().holdings.entry(self.id.slot()).add(self.hold);
        Self { session: self.session.clone(), id: self.id, hold: self.hold }
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        self.session.release(&mut self.session.lock(), self.id, self.hold);
    }
}
