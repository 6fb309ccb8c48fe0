//! A census, with what each store says of itself.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ebbtide::internal::{
    Address, Deadline, Inventory, Job, ListedMember, ListedObject, observe_inventory, observe_stats,
};
use ebbtide::{Error, Stats};
use ebbtide_census::{Census, Place, Process, Segment, listening_stores};

use super::loaders::Loaders;
use crate::failure::Failure;

/// A keeper that is stopped must not stop the report.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);
/// How long a keeper that did not answer is left alone, since each question to it takes that long.
const STALLED_REST: Duration = Duration::from_secs(4);

pub(crate) struct Survey {
    pub census: Census,
    pub stores: Vec<SeenStore>,
    /// Only a monitor asks for these.
    pub loaders: Loaders,
}

/// One tenant of a store.
pub(crate) struct SeenStore {
    pub socket: PathBuf,
    address: Address,
    /// `None` if the keeper is out of sight, or has started since the census.
    pub keeper_pid: Option<u32>,
    /// Whether it is among those that were asked for. The others only explain the census.
    pub is_followed: bool,
    /// Whether the user gave its address, and so expects to hear of it.
    pub is_named: bool,
    /// The answer to the last question, which was at `asked_at`.
    pub stats: Result<Stats, Silence>,
    pub asked_at: Instant,
    /// What it said when it last answered.
    pub last_stats: Option<Stats>,
    /// What it said when the census was taken, so that the two are of one moment.
    pub stats_at_census: Option<Stats>,
    /// `None` unless it answered when it was last asked for this.
    pub inventory: Option<Inventory>,
}

/// Why a store gives no figures.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Silence {
    #[error("it has ended, or has not started")]
    Gone,
    #[error("{0}")]
    Refused(String),
    #[error("its keeper does not answer. Is it stopped?")]
    Stalled,
    #[error("{0}")]
    Failed(String),
}

impl Survey {
    pub(crate) fn take() -> Result<Self, Failure> {
        let census = take_census()?;
        let mut stores = find_stores(&census);
        for store in &mut stores {
            store.read_stats();
            store.stats_at_census = store.stats.as_ref().ok().cloned();
        }
        stores.iter_mut().for_each(SeenStore::read_inventory);
        Ok(Self { census, stores, loaders: Loaders::default() })
    }

    pub(crate) fn followed(&self) -> impl Iterator<Item = &SeenStore> {
        self.stores.iter().filter(|store| store.is_followed)
    }

    /// The tenants that make up `segment`.
    pub(crate) fn tenants_of(&self, segment: &Segment) -> Vec<&SeenStore> {
        let Place::Keeper { pid, .. } = segment.place else { return Vec::new() };
        self.stores.iter().filter(|store| store.keeper_pid == Some(pid)).collect()
    }

    /// What the tenants of a store's segment said at the census, if every one answered.
    pub(crate) fn stats_of(&self, segment: &Segment) -> Option<Vec<(&SeenStore, &Stats)>> {
        let Place::Keeper { sockets, .. } = &segment.place else { return None };
        let tenants = self.tenants_of(segment).into_iter();
        let answers: Vec<_> =
            tenants.filter_map(|store| Some((store, store.stats_at_census.as_ref()?))).collect();
        (answers.len() == sockets.len()).then_some(answers)
    }

    /// A member reports its id in its own PID namespace, where it may mean another process.
    pub(crate) fn member(&self, store: &SeenStore, pid: u32) -> Option<&Process> {
        let is_home = |segment: &&Segment| matches!(segment.place, Place::Keeper { pid, .. } if Some(pid) == store.keeper_pid);
        let segment = self.census.segments.iter().find(is_home)?;
        self.census.process(pid).filter(|_| segment.pids.contains(&pid))
    }
}

pub(crate) fn take_census() -> Result<Census, Failure> {
    Ok(Census::take().map_err(|source| ebbtide::Error::System { action: "read /proc", source })?)
}

/// Every store that can be found, whether or not it will answer this user.
pub(crate) fn find_stores(census: &Census) -> Vec<SeenStore> {
    let mut stores = Vec::new();
    for segment in &census.segments {
        if let Place::Keeper { pid, sockets } = &segment.place {
            let address = |socket: &PathBuf| Address::from_bytes(socket.as_os_str().as_bytes());
            stores.extend(sockets.iter().map(|socket| SeenStore::at(address(socket), Some(*pid))));
        }
    }
    // The containers of a pod share a network namespace, but do not see each other's processes.
    let private = listening_stores().into_values().filter(|name| name.starts_with('@'));
    let private = private.map(|name| Address::from_bytes(name.as_bytes()));
    for address in private {
        find_or_add(&mut stores, &address);
    }
    if let Some(address) = Job::chosen_address() {
        find_or_add(&mut stores, &address).is_named = true;
    }
    if let Some(job) = Job::inherited() {
        stores.iter_mut().for_each(|store| store.use_secret_of(&job.address()));
    }
    stores.sort_by(|a, b| a.socket.cmp(&b.socket));
    stores
}

pub(crate) fn find_or_add<'a>(
    stores: &'a mut Vec<SeenStore>,
    address: &Address,
) -> &'a mut SeenStore {
    let index = stores.iter().position(|store| store.is_at(address)).unwrap_or_else(|| {
        stores.push(SeenStore::at(address.clone(), None));
        stores.len() - 1
    });
    &mut stores[index]
}

impl SeenStore {
    fn at(address: Address, keeper_pid: Option<u32>) -> Self {
        let socket = match &address {
            Address::Path(path) => path.clone(),
            private => private.to_string().into(),
        };
        Self {
            socket,
            address,
            keeper_pid,
            is_followed: true,
            is_named: false,
            stats: Err(Silence::Gone),
            asked_at: Instant::now(),
            last_stats: None,
            stats_at_census: None,
            inventory: None,
        }
    }

    pub(crate) fn is_at(&self, address: &Address) -> bool {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.into());
        match (address, &self.address) {
            (Address::Path(theirs), Address::Path(ours)) => real(theirs) == real(ours),
            _ => address.to_string() == self.address.to_string(),
        }
    }

    /// With its secret, a private store also gives its objects' names.
    pub(crate) fn use_secret_of(&mut self, address: &Address) {
        if matches!(address, Address::Private(_)) && self.is_at(address) {
            self.address = address.clone();
        }
    }

    pub(crate) fn take_figures_of(&mut self, old: Self) {
        (self.stats, self.asked_at, self.inventory) = (old.stats, old.asked_at, old.inventory);
        (self.last_stats, self.stats_at_census) = (old.last_stats, old.stats_at_census);
    }

    pub(crate) fn read_stats(&mut self) {
        if matches!(self.stats, Err(Silence::Stalled)) && self.asked_at.elapsed() < STALLED_REST {
            return;
        }
        let answer = promptly(|deadline| observe_stats(&self.address, deadline));
        self.asked_at = Instant::now();
        self.stats = answer.map_err(|error| match error {
            Error::Interrupted => Silence::Stalled,
            Error::StoreGone(_) => Silence::Gone,
            Error::AccessDenied(_) => Silence::Refused(error.to_string()),
            _ => Silence::Failed(error.to_string()),
        });
        if let Ok(stats) = &self.stats {
            self.last_stats = Some(stats.clone());
        }
    }

    pub(crate) fn read_inventory(&mut self) {
        let ask = || {
            promptly(|deadline| observe_inventory(&self.address, Inventory::MAX_OBJECTS, deadline))
        };
        self.inventory = self.stats.is_ok().then(ask).and_then(Result::ok);
    }

    pub(crate) fn members(&self) -> &[ListedMember] {
        self.inventory.as_ref().map_or(&[], |inventory| &inventory.members)
    }

    pub(crate) fn objects(&self) -> &[ListedObject] {
        self.inventory.as_ref().map_or(&[], |inventory| &inventory.objects)
    }

    /// Why it gives no figures, unless that is of no concern: another user's store whose keeper
    /// is not even in sight, or one that was found and has since ended.
    pub(crate) fn trouble(&self) -> Option<&Silence> {
        match self.stats.as_ref().err()? {
            Silence::Refused(_) if self.keeper_pid.is_none() && !self.is_named => None,
            Silence::Gone if !self.is_named => None,
            silence => Some(silence),
        }
    }
}

/// Gives up with `Interrupted` on a keeper that does not answer.
pub(crate) fn promptly<T>(
    ask: impl FnOnce(Deadline<'_>) -> ebbtide::Result<T>,
) -> ebbtide::Result<T> {
    let started = Instant::now();
    ask(Deadline::new(None, &|| started.elapsed() > ANSWER_WITHIN))
}
