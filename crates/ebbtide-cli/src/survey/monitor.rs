//! A survey that is kept up to date, at a cost that the programs it watches will not notice.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::{Duration, Instant};

use ebbtide::internal::Address;
use ebbtide_census::listening_stores;

use super::loaders::Loaders;
use super::stores::{SeenStore, Silence, Survey, find_or_add, find_stores, take_census};
use crate::failure::Failure;

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// Each kind of work may take one part in this many of the machine's processor time.
const REST_PER_WORK: u32 = 300;
/// A census locks each process's address space in turn, however many processors there are.
const LEAST_REST_PER_WORK: u32 = 20;
const LONGEST_CENSUS_REST: Duration = Duration::from_secs(60);
const LONGEST_STORE_REST: Duration = Duration::from_secs(3);

/// Which stores to follow.
pub(crate) enum Selection {
    Everything,
    /// The tenants of the store that this process keeps.
    Own,
    /// A job's store, and the name of its watcher.
    One(Address, String),
}

pub(crate) struct Monitor {
    pub survey: Survey,
    selection: Selection,
    listening: BTreeMap<u64, String>,
    /// Whether a store has come or gone since the census.
    is_census_outdated: bool,
    census_at: Instant,
    census: Pace,
    sockets: Pace,
    stats: Pace,
    inventories: Pace,
}

impl Monitor {
    pub(crate) fn start(selection: Selection) -> Result<Self, Failure> {
        let (listening, mut census) = (listening_stores(), Pace::new(LONGEST_CENSUS_REST));
        let survey = Survey {
            census: census.time(take_census)?,
            stores: Vec::new(),
            loaders: Loaders::default(),
        };
        let [sockets, stats, inventories] = [LONGEST_STORE_REST; 3].map(Pace::new);
        let (is_census_outdated, census_at) = (false, Instant::now());
        let mut monitor = Self {
            survey,
            selection,
            listening,
            is_census_outdated,
            census_at,
            census,
            sockets,
            stats,
            inventories,
        };
        monitor.ask_stores_of_census();
        Ok(monitor)
    }

    pub(crate) fn census_age(&self) -> Duration {
        self.census_at.elapsed()
    }

    /// Whether the stores that it was started for all answer.
    pub(crate) fn is_healthy(&self) -> bool {
        matches!(self.selection, Selection::Everything)
            || self.survey.followed().next().is_some()
                && self.survey.followed().all(|store| store.stats.is_ok())
    }

    /// Notices new stores, and updates the statistics of those that are followed.
    pub(crate) fn update_stats(&mut self) {
        if self.sockets.is_due() {
            let listening = self.sockets.time(listening_stores);
            // Only a census finds a served store's path. Those come seldom, and jobs' stores often.
            let served = |stores: &BTreeMap<u64, String>| -> Vec<u64> {
                let served = stores.iter().filter(|(_, name)| !name.starts_with('@'));
                served.map(|(inode, _)| *inode).collect()
            };
            // The dashboard of `serve` may look just as its socket is being given its name.
            let is_early =
                matches!(self.selection, Selection::Own) && self.survey.followed().count() == 0;
            if served(&listening) != served(&self.listening)
                || (is_early && self.census.is_rested())
            {
                self.retake_census();
            } else if listening != self.listening {
                (self.listening, self.is_census_outdated) = (listening, true);
                self.follow_stores();
            }
        }
        if self.stats.is_due() {
            let followed = self.survey.stores.iter_mut().filter(|store| store.is_followed);
            // The wait for a stopped keeper is no work, and must not slow the others' figures.
            let (stalled, others): (Vec<_>, Vec<_>) =
                followed.partition(|store| matches!(store.stats, Err(Silence::Stalled)));
            stalled.into_iter().for_each(SeenStore::read_stats);
            self.stats.time(|| others.into_iter().for_each(SeenStore::read_stats));
            self.survey.loaders = match &self.selection {
                Selection::One(_, watcher) => Loaders::ask(Some(watcher)),
                Selection::Everything | Selection::Own => Loaders::ask(None),
            };
        }
    }

    /// Updates the census as well.
    pub(crate) fn update_census(&mut self) {
        if self.census.is_due() || (self.is_census_outdated && self.census.is_rested()) {
            self.retake_census();
        }
        self.update_stats();
    }

    /// Updates the lists of members and objects as well.
    pub(crate) fn update_all(&mut self) {
        self.update_census();
        if self.inventories.is_due() {
            self.inventories.time(|| {
                for store in &mut self.survey.stores {
                    if !store.is_followed {
                        store.read_stats();
                    }
                    store.read_inventory();
                }
            });
        }
    }

    /// Takes a census because the user asks. However often that is, half the time is left idle.
    pub(crate) fn rescan(&mut self) {
        if self.census_age() >= self.census.last_took {
            self.retake_census();
            self.survey.stores.iter_mut().for_each(SeenStore::read_inventory);
        }
    }

    fn retake_census(&mut self) {
        let listening = listening_stores();
        // After a failure, such as a shortage of descriptors, the last one serves.
        if let Ok(census) = self.census.time(take_census) {
            (self.survey.census, self.census_at) = (census, Instant::now());
            (self.listening, self.is_census_outdated) = (listening, false);
            self.ask_stores_of_census();
        }
    }

    fn ask_stores_of_census(&mut self) {
        self.follow_stores();
        for store in &mut self.survey.stores {
            store.read_stats();
            store.stats_at_census = store.stats.as_ref().ok().cloned();
        }
    }

    fn follow_stores(&mut self) {
        let mut stores = find_stores(&self.survey.census);
        for store in &mut stores {
            store.is_followed = match &self.selection {
                Selection::Everything => true,
                Selection::Own => store.keeper_pid == Some(std::process::id()),
                Selection::One(..) => false,
            };
        }
        if let Selection::One(address, _) = &self.selection {
            let store = find_or_add(&mut stores, address);
            store.use_secret_of(address);
            (store.is_followed, store.is_named) = (true, true);
        }
        let mut known = std::mem::take(&mut self.survey.stores);
        for store in &mut stores {
            match known.iter().position(|old| old.socket == store.socket) {
                Some(index) => store.take_figures_of(known.swap_remove(index)),
                None if store.is_followed => store.read_stats(),
                None => {}
            }
        }
        self.survey.stores = stores;
    }
}

/// Spaces a piece of work out in proportion to how long it takes.
struct Pace {
    last_at: Instant,
    last_took: Duration,
    rest: Duration,
    longest_rest: Duration,
    rest_per_work: u32,
}

impl Pace {
    fn new(longest_rest: Duration) -> Self {
        let processors = std::thread::available_parallelism().map_or(1, NonZero::get);
        let processors = u32::try_from(processors).unwrap_or(u32::MAX);
        let rest_per_work = (REST_PER_WORK / processors).max(LEAST_REST_PER_WORK);
        let (last_took, rest) = Default::default();
        Self { last_at: Instant::now(), last_took, rest, longest_rest, rest_per_work }
    }

    fn is_due(&self) -> bool {
        self.last_at.elapsed() >= self.rest
    }

    /// Whether it can be done again already, for a good reason.
    fn is_rested(&self) -> bool {
        self.last_at.elapsed() >= self.rest.min(self.last_took * LEAST_REST_PER_WORK)
    }

    fn time<T>(&mut self, work: impl FnOnce() -> T) -> T {
        self.last_at = Instant::now();
        let result = work();
        self.rest_after(self.last_at.elapsed());
        result
    }

    /// Goes by the quicker of the last two turns, or one stall would leave old figures on show.
    fn rest_after(&mut self, took: Duration) {
        let usual = took.min(std::mem::replace(&mut self.last_took, took));
        // Somewhat under the interval, so that a caller who comes on time never finds it early.
        self.rest = (usual * self.rest_per_work).clamp(INTERVAL / 2, self.longest_rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_work_that_is_slow_twice_earns_a_long_rest() {
        let mut pace = Pace::new(LONGEST_CENSUS_REST);
        let rests = [1, 9000, 1, 9000, 9000].map(|millis| {
            pace.rest_after(Duration::from_millis(millis));
            pace.rest == LONGEST_CENSUS_REST
        });
        assert_eq!(rests, [false, false, false, false, true]);
    }
}
