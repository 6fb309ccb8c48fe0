//! Noticing that the OOM killer has taken one of the job's processes, and who held what before.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::time::{Duration, Instant};

use ebbtide::Size;
use ebbtide_memory::internal::{Cgroup, field, read_text};
use ebbtide_memory::{Gauge, Headroom};
use ebbtide_meter::{Figure, Resident};
use serde::Serialize;

use super::ledger::Ledger;

/// The kernel counts a kill before its victim has gone.
const DYING: Duration = Duration::from_secs(5);
/// No program backs new pages faster.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;
const HOLDERS_SHOWN: usize = 4;

#[derive(Clone, Serialize)]
pub(super) struct Holder {
    pub pid: u32,
    pub role: String,
    /// Of its heap, leaving out what a worker still shares with its trainer.
    pub bytes: u64,
    /// What the killer chooses by.
    #[serde(skip)]
    resident_bytes: u64,
}

/// The job's memory at one moment.
#[derive(Clone, Serialize)]
pub(super) struct Figures {
    pub limit_bytes: u64,
    /// `cgroup` or `machine`.
    pub limit_of: &'static str,
    /// The store's memory is a part of this.
    pub shared_bytes: Option<u64>,
    /// The largest first.
    pub holders: Vec<Holder>,
    #[serde(skip)]
    at: Instant,
}

#[derive(Serialize)]
pub(super) struct Kill {
    pub pid: u32,
    pub role: String,
    /// How long before it was noticed the figures were taken.
    pub age_seconds: f64,
    #[serde(flatten)]
    pub figures: Figures,
}

pub(super) struct OomWatch {
    /// `None` where only the machine's figures are to be had.
    cgroup: Option<Cgroup>,
    headroom: Headroom,
    kill_count: u64,
    last: Option<Figures>,
    /// From before a kill whose victim is not yet known, and when that was noticed.
    before_kill: Option<(Figures, Instant)>,
}

impl OomWatch {
    pub(super) fn new() -> Self {
        let cgroup = Cgroup::with_ancestors(Path::new("/")).into_iter().next();
        let cgroup = cgroup.filter(|cgroup| cgroup.oom_kills().is_some());
        let headroom = Gauge::of_this_process().read();
        let mut watch = Self { cgroup, headroom, kill_count: 0, last: None, before_kill: None };
        watch.kill_count = watch.count_kills();
        watch
    }

    fn count_kills(&self) -> u64 {
        let of_machine = || field(&read_text(Path::new("/proc/vmstat"))?, "oom_kill");
        self.cgroup.as_ref().map_or_else(of_machine, Cgroup::oom_kills).unwrap_or(self.kill_count)
    }

    /// How long it would take the job to run out of memory.
    pub(super) fn safe_time(&self) -> Duration {
        Duration::from_millis(self.headroom.free_bytes / BYTES_PER_MILLISECOND)
    }

    /// `living` has to be from before this call, so that no death is seen before its kill.
    pub(super) fn look(
        &mut self,
        living: &HashMap<u32, Resident>,
        ledger: &Ledger,
    ) -> Option<Kill> {
        let kill_count = self.count_kills();
        if std::mem::replace(&mut self.kill_count, kill_count) < kill_count {
            self.before_kill = self.last.take().map(|figures| (figures, Instant::now()));
        }
        self.before_kill.take_if(|(_, noticed_at)| noticed_at.elapsed() > DYING);
        let kill = self.before_kill.as_ref().and_then(|(figures, noticed_at)| {
            let Holder { pid, role, .. } = victim(figures, living, ledger)?.clone();
            let age_seconds = (*noticed_at - figures.at).as_secs_f64();
            Some(Kill { pid, role, age_seconds, figures: figures.clone() })
        });
        self.before_kill.take_if(|_| kill.is_some());
        self.headroom = Gauge::of_this_process().read();
        self.last = Some(Figures {
            limit_bytes: self.headroom.capacity_bytes,
            limit_of: if self.headroom.in_cgroup { "cgroup" } else { "machine" },
            shared_bytes: self.shared_bytes(),
            holders: holders(living, ledger),
            at: Instant::now(),
        });
        kill
    }

    fn shared_bytes(&self) -> Option<u64> {
        match self.cgroup.as_ref().filter(|_| self.headroom.in_cgroup) {
            Some(cgroup) => field(&read_text(&cgroup.directory.join("memory.stat"))?, "shmem"),
            None => Some(field(&read_text(Path::new("/proc/meminfo"))?, "Shmem:")? << 10),
        }
    }
}

/// The killer takes the largest, and others may have exited in its wake.
fn victim<'a>(
    figures: &'a Figures,
    living: &HashMap<u32, Resident>,
    ledger: &Ledger,
) -> Option<&'a Holder> {
    let workers = ledger.loaders.iter().flat_map(|loader| loader.crews.workers());
    let closed = workers.filter(|worker| worker.sheet.figures()[Figure::IsClosed] != 0);
    let closed: HashSet<_> = closed.map(|worker| worker.pid).collect();
    let has_died =
        |holder: &&Holder| !living.contains_key(&holder.pid) && !closed.contains(&holder.pid);
    figures.holders.iter().filter(has_died).max_by_key(|holder| holder.resident_bytes)
}

fn holders(living: &HashMap<u32, Resident>, ledger: &Ledger) -> Vec<Holder> {
    let holder = |(&pid, resident): (&u32, &Resident)| {
        let (bytes, resident_bytes) = (resident.anonymous_bytes, resident.all_bytes);
        (pid, Holder { pid, role: "a Python process".into(), bytes, resident_bytes })
    };
    let mut holders: HashMap<_, _> = living.iter().map(holder).collect();
    let has_ranks = ledger.loaders.iter().any(|loader| loader.label.rank > 0);
    for loader in &ledger.loaders {
        let rank =
            if has_ranks { format!(" of rank {}", loader.label.rank) } else { String::new() };
        if let Some(trainer) = holders.get_mut(&loader.pid) {
            trainer.role = format!("the trainer{rank}");
        }
        for worker in loader.crews.workers() {
            if let Some(holder) = holders.get_mut(&worker.pid) {
                let figures = worker.sheet.figures();
                let shared =
                    figures[Figure::ResidentBytes].saturating_sub(figures[Figure::PrivateBytes]);
                holder.bytes = holder.bytes.saturating_sub(shared);
                holder.role = format!("a worker{rank} for {}", loader.label.name);
            }
        }
    }
    let mut holders: Vec<_> = holders.into_values().collect();
    holders.sort_by_key(|holder| std::cmp::Reverse(holder.bytes));
    holders
}

impl Kill {
    /// May hold any text.
    pub(super) fn lines(&self) -> Vec<String> {
        let Figures { limit_bytes, limit_of, shared_bytes, holders, .. } = &self.figures;
        let mut lines = vec![format!(
            "the OOM killer took {} (pid {}). The {limit_of}'s limit is {}, and {:.1} s before:",
            self.role,
            self.pid,
            Size(*limit_bytes),
            self.age_seconds
        )];
        let (shown, rest) = holders.split_at(holders.len().min(HOLDERS_SHOWN));
        let line = |bytes, who| format!("  {:>10}  {who}", Size(bytes).to_string());
        lines.extend(shown.iter().map(|h| line(h.bytes, format!("{} (pid {})", h.role, h.pid))));
        let rest_bytes = rest.iter().map(|holder| holder.bytes).sum();
        lines.extend((rest_bytes > 0).then(|| line(rest_bytes, format!("{} more", rest.len()))));
        lines.extend(shared_bytes.map(|bytes| line(bytes, "shared memory, with the store".into())));
        lines
    }
}
