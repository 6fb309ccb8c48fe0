//! A census, with what each store says of itself.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ebbtide::Stats;
use ebbtide::internal::{Address, Deadline, Inventory, Job, observe_inventory, observe_stats};
use ebbtide_census::{Census, Place, Process, Segment, listening_stores};

use crate::failure::Failure;

/// A keeper that is stopped must not stop the report.
const ANSWER_WITHIN: Duration = Duration::from_secs(1);

pub(crate) struct Survey {
    pub census: Census,
    pub stores: Vec<SeenStore>,
}

/// One tenant of a store.
pub(crate) struct SeenStore {
    pub socket: PathBuf,
    address: Address,
    /// `None` if the keeper is out of sight.
    pub keeper_pid: Option<u32>,
    pub stats: Result<Stats, String>,
    pub inventory: Inventory,
}

impl Survey {
    pub(crate) fn take() -> Result<Self, Failure> {
        let census = take_census()?;
        let mut stores = find_stores(&census);
        for store in &mut stores {
            store.read_stats();
            store.read_inventory();
        }
        Ok(Self { census, stores })
    }

    /// The tenants that make up `segment`, as far as they answer.
    pub(crate) fn tenants_of(&self, segment: &Segment) -> Vec<(&SeenStore, &Stats)> {
        let Place::Keeper { pid, .. } = segment.place else { return Vec::new() };
        let own = self.stores.iter().filter(|store| store.keeper_pid == Some(pid));
        own.filter_map(|store| Some((store, store.stats.as_ref().ok()?))).collect()
    }

    /// The bytes that are live and warm in a store's segment, if every tenant answers.
    pub(crate) fn live_and_warm(&self, segment: &Segment) -> Option<(u64, u64)> {
        let Place::Keeper { sockets, .. } = &segment.place else { return None };
        let tenants = self.tenants_of(segment);
        let sum = |figure: fn(&Stats) -> u64| {
            tenants.iter().map(|(_, stats)| figure(stats)).fold(0, u64::saturating_add)
        };
        (tenants.len() == sockets.len())
            .then(|| (sum(|stats| stats.live_bytes), sum(|stats| stats.warm_bytes)))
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
    for address in private.chain(Job::chosen_address()) {
        if !stores.iter().any(|store| store.is_at(&address)) {
            stores.push(SeenStore::at(address, None));
        }
    }
    if let Some(job) = Job::inherited() {
        stores.iter_mut().for_each(|store| store.use_secret_of(&job.address()));
    }
    stores.sort_by(|a, b| a.socket.cmp(&b.socket));
    stores
}

impl SeenStore {
    pub(crate) fn at(address: Address, keeper_pid: Option<u32>) -> Self {
        let socket = match &address {
            Address::Path(path) => path.clone(),
            private => private.to_string().into(),
        };
        let stats = Err("not asked yet".into());
        Self { socket, address, keeper_pid, stats, inventory: Inventory::default() }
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

    pub(crate) fn read_stats(&mut self) {
        self.stats = promptly(|deadline| observe_stats(&self.address, deadline));
    }

    pub(crate) fn read_inventory(&mut self) {
        let ask = || {
            promptly(|deadline| observe_inventory(&self.address, Inventory::MAX_OBJECTS, deadline))
        };
        self.inventory = self.stats.is_ok().then(ask).and_then(Result::ok).unwrap_or_default();
    }
}

fn promptly<T>(ask: impl FnOnce(Deadline<'_>) -> ebbtide::Result<T>) -> Result<T, String> {
    let started = Instant::now();
    ask(Deadline::new(None, &|| started.elapsed() > ANSWER_WITHIN)).map_err(|error| match error {
        ebbtide::Error::Interrupted => "its keeper does not answer. Is it stopped?".into(),
        error => error.to_string(),
    })
}
