//! What the kernel says that a process has used, and may use.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use ebbtide::internal::page_bytes;
use ebbtide_memory::internal::{Cgroup, read_text};
use rustix::time::{ClockId, clock_gettime};

/// In nanoseconds, and the same for all processes.
pub fn now() -> u64 {
    nanos(ClockId::Monotonic)
}

/// Of this process, in nanoseconds.
pub fn cpu_time() -> u64 {
    nanos(ClockId::ProcessCPUTime)
}

fn nanos(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    time.tv_sec.unsigned_abs() * 1_000_000_000 + time.tv_nsec.unsigned_abs()
}

fn numbers(path: impl AsRef<Path>) -> Option<[u64; 3]> {
    let text = read_text(path.as_ref())?;
    let mut words = text.split_ascii_whitespace().map(|word| word.parse().ok());
    Some([words.next()??, words.next()??, words.next()??])
}

/// A process's resident memory, with shared pages counted in full.
#[derive(Clone, Copy, Debug, Default)]
pub struct Resident {
    /// With files and shared memory.
    pub all_bytes: u64,
    /// Without those.
    pub anonymous_bytes: u64,
}

impl Resident {
    /// `None` once it has begun to exit.
    pub fn of(pid: impl std::fmt::Display) -> Option<Self> {
        let [size, all, files] = numbers(format!("/proc/{pid}/statm"))?;
        let [all_bytes, anonymous_bytes] =
            [all, all.saturating_sub(files)].map(|pages| pages * page_bytes());
        (size > 0).then_some(Self { all_bytes, anonymous_bytes })
    }
}

/// This process's page faults that needed no disk.
#[allow(unsafe_code)]
pub fn minor_faults() -> u64 {
    // SAFETY: `rusage` is all integers, and `getrusage` writes no more than one of them.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &raw mut usage);
        usage
    };
    u64::try_from(usage.ru_minflt).unwrap_or(0)
}

/// The anonymous memory that this process shares with no other. It takes milliseconds to find.
pub(crate) fn private_bytes() -> Option<u64> {
    let maps = read_text(Path::new("/proc/self/smaps"))?;
    let (mut total, mut private) = (0, 0);
    for (key, value) in maps.lines().filter_map(|line| line.split_once(':')) {
        let bytes = || value.trim().trim_end_matches(" kB").parse().map_or(0, |kib: u64| kib << 10);
        match key {
            "Private_Clean" => private = bytes(),
            "Private_Dirty" => private += bytes(),
            "Anonymous" => total += private.min(bytes()),
            _ => {}
        }
    }
    Some(total)
}

/// How long the calling thread has been ready to run, but had no core.
pub(crate) fn own_queued_time() -> u64 {
    numbers("/proc/thread-self/schedstat").map_or(0, |[_, queued, _]| queued)
}

/// Each thread's running and queued time, by id. Those that have ended keep their last figures.
#[derive(Default)]
pub(crate) struct Threads(HashMap<u32, [u64; 2]>);

impl Threads {
    pub(crate) fn update(&mut self) {
        let mut ended = std::mem::take(&mut self.0);
        for entry in std::fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if let (Some(id), Some([running, queued, _])) =
                (id, numbers(entry.path().join("schedstat")))
            {
                ended.remove(&id);
                self.0.insert(id, [running, queued]);
            }
        }
        self.0.insert(0, [0, ended.values().map(|[_, queued]| queued).sum()]);
    }

    pub(crate) fn queued_time(&self) -> u64 {
        self.0.values().map(|[_, queued]| queued).sum()
    }

    /// Those that have run at least a fifth as much as the busiest, but for `left_out`.
    pub(crate) fn busy_count(&self, left_out: u32) -> u64 {
        let times = || self.0.iter().filter(|(id, _)| **id != left_out).map(|(_, times)| times[0]);
        let most = times().max().unwrap_or(0);
        times().filter(|time| *time > most / 5).count() as u64
    }
}

/// How many cores this process may use, and a digest of which they are.
pub(crate) fn cores() -> (f64, u64) {
    let mut digest = DefaultHasher::new();
    let affinity = rustix::thread::sched_getaffinity(None).ok();
    affinity.hash(&mut digest);
    let quotas = Cgroup::for_cpu(Path::new("/"));
    let quotas = quotas.iter().filter_map(Cgroup::quota_cores);
    (quotas.fold(affinity.map_or(1.0, |set| set.count().into()), f64::min), digest.finish())
}
