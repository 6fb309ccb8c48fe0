//! What limits a loader, and the one change that is most likely to help.

use serde::Serialize;

use super::profile::{Profile, ratio};
use crate::wording::{counted, percent, seconds, tenths};

const FEWEST_BATCHES: u64 = 4;
/// A smaller share of waiting is not worth a change.
const NOTABLE_WAIT: f64 = 0.1;
/// How much more than the usual rank a slow one waits.
const SLOW_RANK_LEAD: f64 = 0.2;
/// From this share of the cores, there are none to spare.
const USED_UP: f64 = 0.85;
/// The share of its time that a starved trainer is kept from a core.
const STARVED: f64 = 0.25;
/// The share of their work for which workers that wait for storage are asleep.
const BLOCKED: f64 = 0.5;
/// The share of their time that workers have to spare, if they are not what is slow.
const IDLE: f64 = 0.4;
/// From this many times the mean, the slowest batch is worth naming.
const UNEVEN: f64 = 3.0;
const MOST_WORKERS: f64 = 32.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Limit {
    Unknown,
    None,
    SlowRank,
    TooFewWorkers,
    TooManyWorkers,
    TooManyThreads,
    Cores,
    Starting,
    Storage,
    UnevenSamples,
    Receiving,
}

type Advice = (Limit, String);

pub(super) fn advise(loader: &Profile, all: &[Profile]) -> Advice {
    let peers: Vec<_> = all.iter().filter(|other| loader.is_peer_of(other)).collect();
    let own = Case::new(loader, &peers).advice();
    let Some(slow) = slow_rank(loader, &peers) else { return own };
    let (rank, share) = (slow.label.rank, percent(slow.wait_share()));
    match own {
        (_, cause) if slow.pid == loader.pid => {
            let text = format!("Rank {rank} is the slow rank: it waits {share} of the time, and");
            (Limit::SlowRank, format!("{text} holds up the others. {cause}"))
        }
        (Limit::None, _) => {
            (Limit::None, format!("This rank's loader is not your limit, but rank {rank}'s is."))
        }
        own => own,
    }
}

fn slow_rank<'a>(loader: &'a Profile, peers: &[&'a Profile]) -> Option<&'a Profile> {
    let others = peers.iter().copied().filter(|peer| peer.label.rank != loader.label.rank);
    let mut ranks: Vec<_> = others.chain([loader]).collect();
    ranks.sort_by(|a, b| a.wait_share().total_cmp(&b.wait_share()));
    let slowest = ranks.pop()?;
    let usual = ranks.get(ranks.len() / 2)?;
    (slowest.wait_share() >= usual.wait_share() + SLOW_RANK_LEAD).then_some(slowest)
}

/// A loader, among the processes that share its cores.
struct Case<'a> {
    loader: &'a Profile,
    workers: f64,
    cores: f64,
    /// This process and its peers.
    sharers: f64,
    cores_used: f64,
    cores_wanted: f64,
}

impl<'a> Case<'a> {
    fn new(loader: &'a Profile, peers: &[&'a Profile]) -> Self {
        let sharers = peers.iter().copied().filter(|p| p.label.core_set == loader.label.core_set);
        let sharers: Vec<_> = sharers.chain([loader]).collect();
        Self {
            loader,
            workers: loader.label.workers.into(),
            cores: loader.label.cores,
            sharers: sharers.len() as f64,
            cores_used: sharers.iter().map(|sharer| sharer.cores_used()).sum(),
            cores_wanted: sharers.iter().map(|sharer| sharer.cores_wanted()).sum(),
        }
    }

    fn advice(&self) -> Advice {
        let loader = self.loader;
        if loader.batches < FEWEST_BATCHES {
            return (Limit::Unknown, "There were too few batches to judge.".into());
        }
        if loader.label.workers > 0 && loader.starts == 0 {
            return (
                Limit::Unknown,
                "Its workers sent no figures, so the cause is unknown.".into(),
            );
        }
        let is_fine = loader.wait_share() < NOTABLE_WAIT;
        let is_fine_once_started = self.steady_wait_share() < NOTABLE_WAIT;
        let advice = self.restarts().or_else(|| {
            let is_slow = !is_fine && !is_fine_once_started;
            let is_starved = loader.trainer_queued >= STARVED;
            (self.too_many_threads().filter(|_| is_slow || is_starved))
                .or_else(|| self.too_many_workers().filter(|_| !is_fine || is_starved))
                .or_else(|| is_slow.then(|| self.slow_work()))
        });
        advice.unwrap_or_else(|| match is_fine {
            true => (Limit::None, "The loader is not your limit.".into()),
            false => {
                let edges = seconds(loader.waited_at_edges);
                let text = format!("{edges} of the wait was for it to start and stop.");
                (Limit::None, format!("The loader is not your limit once it is going: {text}"))
            }
        })
    }

    /// Without the edges of passes, if the first batch of a pass is not most of them.
    fn steady_wait_share(&self) -> f64 {
        let loader = self.loader;
        let has_middle = loader.batches >= 2 * loader.passes;
        let edges = if has_middle { loader.waited_at_edges } else { 0.0 };
        ratio(loader.waited - edges, loader.looped - edges)
    }

    fn has_no_spare_cores(&self) -> bool {
        self.cores_wanted >= USED_UP * self.cores
    }

    /// The share of their work for which the workers neither ran nor were ready to.
    fn blocked_share(&self) -> f64 {
        let loader = self.loader;
        1.0 - ratio(loader.worker_cpu + loader.worker_queued, loader.workers.busy()).min(1.0)
    }

    /// Of the workers' time, between their start and their stop.
    fn idle_share(&self) -> f64 {
        let (loader, times) = (self.loader, self.loader.workers);
        let up = self.workers * (loader.looped - loader.start_and_stop_time());
        1.0 - ratio(times.busy(), up.min(times.busy() + times.idle)).min(1.0)
    }

    fn is_grain(&self) -> bool {
        self.loader.label.framework == "grain"
    }

    fn set_workers(&self, count: f64) -> String {
        let setting = format!(
            "num_workers={}",
            count.clamp(1.0, MOST_WORKERS.max(2.0 * self.workers)).round()
        );
        match self.is_grain() && self.loader.label.workers == 0 {
            true => format!("mp_prefetch with {setting}"),
            false => setting,
        }
    }

    fn cores_text(&self) -> String {
        format!("{} core{}", tenths(self.cores), if self.cores == 1.0 { "" } else { "s" })
    }

    fn restarts(&self) -> Option<Advice> {
        let loader = self.loader;
        let lost = loader.start_and_stop_time();
        let is_notable = lost >= NOTABLE_WAIT * loader.looped && lost >= loader.waited / 3.0;
        (is_notable && loader.starts > 1 && !loader.label.is_persistent).then(|| {
            let cure = match self.is_grain() {
                true => "Make them persistent: repeat() the data set, and keep one iterator",
                false => "Keep one loader, with persistent_workers=True",
            };
            let (starts, share) = (loader.starts, percent(lost / loader.looped));
            let text = format!("Starting its workers {starts} times took {share} of the loop.");
            (Limit::Starting, format!("{text} {cure}."))
        })
    }

    fn too_many_threads(&self) -> Option<Advice> {
        let (loader, threads) = (self.loader, self.loader.busy_threads);
        let are_many = threads > 1 && self.sharers * self.workers * threads as f64 > self.cores;
        // Threads that mostly sleep, as readers of slow storage do, crowd nobody.
        let do_crowd = loader.worker_queued >= loader.worker_cpu / 2.0
            && loader.worker_cpu + loader.worker_queued >= 1.25 * loader.workers.busy();
        (are_many && do_crowd && self.has_no_spare_cores()).then(|| {
            let cure = match self.is_grain() {
                true => "ReadOptions(num_threads=1), and OMP_NUM_THREADS=1",
                false => "OMP_NUM_THREADS=1, cv2.setNumThreads(0), or the data set's own pool",
            };
            let text =
                format!("Each worker keeps {threads} threads busy, on {}.", self.cores_text());
            (Limit::TooManyThreads, format!("{text} Use fewer threads in each: {cure}."))
        })
    }

    fn too_many_workers(&self) -> Option<Advice> {
        let loader = self.loader;
        // A worker that sleeps for half of its work needs half a core.
        let fitting = (self.cores / self.sharers / (1.0 - self.blocked_share()).max(0.01)).round();
        let is_crowded = self.workers > 1.25 * fitting.max(1.0)
            && self.has_no_spare_cores()
            && loader.worker_cores() >= self.cores_used / self.sharers / 4.0;
        is_crowded.then(|| {
            let (workers, cores) = (loader.label.workers, self.cores_text());
            let (harm, count) = match self.steady_wait_share() < NOTABLE_WAIT {
                true => {
                    let share = percent(loader.trainer_queued);
                    let harm =
                        format!("starve the trainer: it had no core for {share} of the time");
                    (harm, (fitting - loader.trainer_cores).max(loader.worker_cores().ceil()))
                }
                false => ("only take turns, since the cores are used up".into(), fitting),
            };
            let text = format!("{workers} workers on {cores} {harm}.");
            (
                Limit::TooManyWorkers,
                format!("{text} Use fewer workers: {}.", self.set_workers(count)),
            )
        })
    }

    /// The program waits for batch after batch.
    fn slow_work(&self) -> Advice {
        let loader = self.loader;
        if loader.label.framework == "torchdata.nodes" {
            let text =
                "Its nodes are not timed. If one of them maps samples, give it more workers.";
            return (Limit::Unknown, text.into());
        }
        let enough = (self.workers.max(1.0) / (1.0 - self.steady_wait_share()).max(0.01)).ceil();
        let is_at_quota = self.cores_used >= USED_UP * self.cores;
        if loader.label.workers == 0 {
            let enough = ratio(loader.waited, loader.looped - loader.waited).ceil();
            // A worker that mostly sleeps needs only a part of a core.
            let room = self.cores / self.sharers / loader.trainer_cores.clamp(0.25, 1.0);
            return match is_at_quota {
                true => self.out_of_cores(),
                false => {
                    let cure = self.set_workers(enough.min(room));
                    let text = "The program loads each batch itself.";
                    (Limit::TooFewWorkers, format!("{text} Use more workers: {cure}."))
                }
            };
        }
        let (idle, blocked) = (self.idle_share(), self.blocked_share());
        if idle >= IDLE && !is_at_quota {
            return self.idle_workers(idle);
        }
        if blocked >= BLOCKED && !is_at_quota {
            let text = format!(
                "Slow storage or network: the workers are blocked for {} of their work. Move the \
                 data to a local disk, or overlap the reads with more workers: {}.",
                percent(blocked),
                self.set_workers(enough.min(4.0 * self.workers))
            );
            return (Limit::Storage, text);
        }
        if self.has_no_spare_cores() {
            return self.out_of_cores();
        }
        let spare = ((self.cores - self.cores_used) / self.sharers).round().max(1.0);
        let text = format!(
            "{} cannot keep up, and the job uses {} of {}. Use more workers: {}.",
            counted(loader.label.workers as usize, "worker", "workers"),
            tenths(self.cores_used),
            self.cores_text(),
            self.set_workers(enough.min(self.workers + spare))
        );
        (Limit::TooFewWorkers, text)
    }

    fn idle_workers(&self, idle: f64) -> Advice {
        let loader = self.loader;
        let text = format!("The workers are idle for {} of their time", percent(idle));
        let unevenness = ratio(loader.slowest_batch_time, loader.batch_time);
        // No batch holds the program up for longer than it takes.
        let can_explain = loader.outlier_time >= (loader.waited - loader.waited_at_edges) / 2.0;
        if unevenness >= UNEVEN && can_explain {
            let buffer = if self.is_grain() { "per_worker_buffer_size" } else { "prefetch_factor" };
            let cause = format!("behind batches that take up to {unevenness:.0} times the usual");
            let cure = format!("Fix the slowest samples, or raise {buffer}");
            return (Limit::UnevenSamples, format!("{text}, {cause}. {cure}."));
        }
        let cause = "so the wait is in the trainer: in its sampler, or in receiving or pinning";
        (Limit::Receiving, format!("{text}, {cause}. Send fewer, larger arrays."))
    }

    fn out_of_cores(&self) -> Advice {
        let times = self.loader.workers;
        let (activity, time, cure) = [
            ("sending", times.sending, "Send fewer, larger arrays"),
            ("collating", times.collating, "Make collating cheaper"),
            ("loading", times.loading, "Make each sample cheaper"),
        ]
        .into_iter()
        .max_by(|a, b| a.1.total_cmp(&b.1))
        .unwrap_or_default();
        let rivals = match self.cores_used < 0.7 * self.cores {
            true => format!(", though this job got only {}", tenths(self.cores_used)),
            false => String::new(),
        };
        let text = format!(
            "The cores are used up ({}{rivals}), with {} of the work in {activity}. {cure}, or get \
             more cores.",
            tenths(self.cores),
            percent(ratio(time, times.busy()))
        );
        (Limit::Cores, text)
    }
}

#[cfg(test)]
mod tests;
