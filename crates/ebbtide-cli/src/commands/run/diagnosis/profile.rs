//! A loader's figures, in the terms that the advice is reasoned in. Times are in seconds.

use ebbtide_meter::Figure::*;
use ebbtide_meter::{Figures, LoaderLabel, SlowSample};
use serde::Serialize;

use crate::commands::run::ledger::{Growth, Loader, Work};

/// Where the workers' time went, summed over them. With none, it is the program's own.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct WorkerSeconds {
    pub starting: f64,
    pub loading: f64,
    pub collating: f64,
    pub sending: f64,
    pub idle: f64,
}

impl WorkerSeconds {
    pub(crate) fn busy(&self) -> f64 {
        self.loading + self.collating + self.sending
    }

    pub(crate) fn all(&self) -> f64 {
        self.starting + self.busy() + self.idle
    }
}

#[derive(Clone, Default)]
pub(crate) struct Profile {
    pub label: LoaderLabel,
    pub pid: u32,
    /// From its first use to its last, in the clock's nanoseconds.
    pub period: (u64, u64),
    pub passes: u64,
    /// How many times it started workers.
    pub starts: u64,
    pub batches: u64,
    pub looped: f64,
    pub waited: f64,
    /// The part of that at the ends of passes.
    pub waited_at_edges: f64,
    /// In cores, on average: the trainer's processor time, and the time that it was kept from one.
    pub trainer_cores: f64,
    pub trainer_queued: f64,
    pub trainer_figures: Figures,
    pub workers: WorkerSeconds,
    pub worker_cpu: f64,
    pub worker_queued: f64,
    /// In the worker that has most.
    pub busy_threads: u64,
    /// Through the store, on average.
    pub batch_bytes: u64,
    pub batch_time: f64,
    pub slowest_batch_time: f64,
    /// Of all batches that took far longer than those before them.
    pub outlier_time: f64,
    pub sample_time: f64,
    pub slow_samples: Vec<SlowSample>,
    pub growth: Growth,
}

pub(crate) fn ratio(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { part / whole } else { 0.0 }
}

impl Profile {
    pub(super) fn of(loader: &Loader) -> Self {
        let (own, work) = (loader.figures(), loader.work());
        let Work { sums, most, .. } = work;
        let per_second = |figure| ratio(own.seconds(figure), own.seconds(ObservedTime));
        let of_workers = |figure| if loader.label.workers > 0 { sums.seconds(figure) } else { 0.0 };
        let mut workers = WorkerSeconds {
            starting: work.starting_time as f64 / 1e9,
            loading: sums.seconds(LoadTime),
            collating: sums.seconds(CollateTime),
            sending: sums.seconds(SendTime),
            idle: 0.0,
        };
        let available = f64::from(loader.label.workers) * own.seconds(LoopTime);
        workers.idle = (available - workers.all()).max(0.0);
        Self {
            label: loader.label.clone(),
            pid: loader.pid,
            period: (own[FirstAt], own[LastAt]),
            passes: own[Passes],
            starts: work.crews,
            batches: own[Batches],
            looped: own.seconds(LoopTime),
            waited: own.seconds(WaitTime),
            waited_at_edges: own.seconds(EdgeTime),
            trainer_cores: per_second(CpuTime),
            trainer_queued: per_second(QueuedTime),
            trainer_figures: own,
            workers,
            worker_cpu: of_workers(CpuTime),
            worker_queued: of_workers(QueuedTime),
            busy_threads: most[BusyThreads],
            batch_bytes: sums[Bytes] / sums[Batches].max(1),
            batch_time: ratio(workers.loading + workers.collating, sums[Batches] as f64),
            slowest_batch_time: most.seconds(SlowestBatchTime),
            outlier_time: sums.seconds(OutlierTime),
            sample_time: ratio(workers.loading, sums[Samples] as f64),
            slow_samples: work.slow_samples,
            growth: work.growth,
        }
    }

    pub(crate) fn wait_share(&self) -> f64 {
        ratio(self.waited, self.looped).min(1.0)
    }

    /// Whether `other` is this loader in another process that ran alongside, as another rank does.
    pub(crate) fn is_peer_of(&self, other: &Self) -> bool {
        let is_alongside = self.period.0 < other.period.1 && other.period.0 < self.period.1;
        self.pid != other.pid && self.label.name == other.label.name && is_alongside
    }

    /// Without the first batch of each pass, which would have to be waited for anyway.
    pub(super) fn start_and_stop_time(&self) -> f64 {
        (self.waited_at_edges - self.passes as f64 * self.batch_time).max(0.0)
    }

    fn working_time(&self) -> f64 {
        (self.looped - self.start_and_stop_time()).max(self.looped / 10.0)
    }

    /// On average, while its workers were up.
    pub(super) fn worker_cores(&self) -> f64 {
        ratio(self.worker_cpu, self.working_time())
    }

    pub(super) fn cores_used(&self) -> f64 {
        self.worker_cores() + self.trainer_cores
    }

    /// With those that it was kept from.
    pub(super) fn cores_wanted(&self) -> f64 {
        self.cores_used() + ratio(self.worker_queued, self.working_time()) + self.trainer_queued
    }
}
