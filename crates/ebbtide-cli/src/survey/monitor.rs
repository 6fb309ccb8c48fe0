//! A survey that is kept up to date, at a cost that the programs it watches will not notice.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::time::{Duration, Instant};

use ebbtide::internal::Address;
use ebbtide_census::listening_stores;

use super::stores::{SeenStore, Survey, find_stores, take_census};
use crate::failure::Failure;

pub(crate) const INTERVAL: Duration = Duration::from_secs(1);
/// Each kind of work may take one part in this many of the machine's processor time.
const REST_PER_WORK: u32 = 300;
/// A census locks each process's address space in turn, however many processors there are.
const LEAST_REST_PER_WORK: u32 = 20;
const LONGEST_CENSUS_REST: Duration = Duration::from_secs(60);
const LONGEST_STORE_REST: Duration = Duration::from_secs(5);
const STARTING: Duration = Duration::from_secs(10);

/// Which stores to follow.
pub(crate) enum Scope {
    Everything,
    /// The tenants of the store that this process keeps.
    Own,
    One(Address),
}

pub(crate) struct Monitor {
    pub survey: Survey,
    scope: Scope,
    started_at: Instant,
    listening: BTreeMap<u64, String>,
    census: Pace,
    stats: Pace,
    inventories: Pace,
}

impl Monitor {
    pub(crate) fn start(scope: Scope) -> Result<Self, Failure> {
        let (listening, mut census) = (listening_stores(), Pace::new(LONGEST_CENSUS_REST));
        let survey = Survey { census: census.time(take_census)?, stores: Vec::new() };
        let [stats, inventories] = [LONGEST_STORE_REST; 2].map(Pace::new);
        let mut monitor = Self {
            survey,
            scope,
            started_at: Instant::now(),
            listening,
            census,
            stats,
            inventories,
        };
        monitor.follow_stores();
        Ok(monitor)
    }

    pub(crate) fn census_age(&self) -> Duration {
        self.census.last_at.elapsed()
    }

    /// Updates the stores' statistics. It takes a census only if a store has come or gone.
    pub(crate) fn glance(&mut self) {
        // The dashboard of `serve` starts a moment before its store does.
        let is_early = matches!(self.scope, Scope::Own) && self.survey.stores.is_empty();
        if (is_early && self.started_at.elapsed() < STARTING)
            || (self.census.is_due() && listening_stores() != self.listening)
        {
            self.retake_census();
        }
        if self.stats.is_due() {
            self.stats.time(|| self.survey.stores.iter_mut().for_each(SeenStore::read_stats));
        }
    }

    /// Updates the census as well.
    pub(crate) fn look(&mut self) {
        if self.census.is_due() {
            self.retake_census();
        }
        self.glance();
    }

    /// Updates the lists of members and objects as well.
    pub(crate) fn inspect(&mut self) {
        self.look();
        if self.inventories.is_due() {
            let stores = self.survey.stores.iter_mut();
            self.inventories.time(|| stores.for_each(SeenStore::read_inventory));
        }
    }

    fn retake_census(&mut self) {
        self.listening = listening_stores();
        // After a failure, such as a shortage of descriptors, the last one serves.
        if let Ok(census) = self.census.time(take_census) {
            self.survey.census = census;
            self.follow_stores();
        }
    }

    fn follow_stores(&mut self) {
        let mut stores = find_stores(&self.survey.census);
        match &self.scope {
            Scope::Everything => {}
            Scope::Own => stores.retain(|store| store.keeper_pid == Some(std::process::id())),
            Scope::One(address) => {
                let found = stores.iter().find(|store| store.is_at(address));
                stores = vec![SeenStore::at(address.clone(), found.and_then(|s| s.keeper_pid))];
            }
        }
        let mut known = std::mem::take(&mut self.survey.stores);
        for store in &mut stores {
            let is_same = |old: &SeenStore| {
                (&old.socket, old.keeper_pid) == (&store.socket, store.keeper_pid)
            };
            match known.iter().position(is_same) {
                Some(index) => *store = known.swap_remove(index),
                None => store.read_stats(),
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
        let processors = std::thread::available_parallelism().map_or(1, NonZero::get) as u32;
        let rest_per_work = (REST_PER_WORK / processors).max(LEAST_REST_PER_WORK);
        let (last_took, rest) = Default::default();
        Self { last_at: Instant::now(), last_took, rest, longest_rest, rest_per_work }
    }

    fn is_due(&self) -> bool {
        self.last_at.elapsed() >= self.rest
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
