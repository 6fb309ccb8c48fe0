//! The checks. Where it can, each tries the real thing.

use std::path::Path;
use std::time::Duration;

use ebbtide::internal::{Deadline, Job, Launcher};
use ebbtide::{Config, Size, Store};
use ebbtide_memory::Gauge;
use ebbtide_memory::internal::{field, read_text};
use rustix::fs::{self, Access, StatVfsMountFlags};
use rustix::process::{Resource, getrlimit};

use super::fixes::Fix;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// What NCCL's manual asks for, and about what four workers prefetch of image batches.
const ENOUGH_SHM_BYTES: u64 = GIB;
/// A page for each lock of a few loaders' queues.
const SEMAPHORE_BYTES: u64 = 256 << 10;
const ENOUGH_MEMORY_BYTES: u64 = GIB;
const ENOUGH_DESCRIPTORS: u64 = 1024;
const TRIAL_BYTES: usize = 8 << 20;
const TRIAL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Status {
    Ok,
    /// Worth knowing, and no finding.
    Note,
    Warn,
    Fail,
}

impl Status {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Note => "note",
            Self::Warn => "warn",
            Self::Fail => "fail",
        }
    }
}

pub(super) struct Check {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
    pub fix: Option<Fix>,
}

type Outcome = (Status, String, Option<Fix>);

pub(super) fn run_all(launcher: &Launcher) -> Vec<Check> {
    let gauge = Gauge::of_this_process();
    let mut outcomes = vec![
        ("/dev/shm", dev_shm(&gauge)),
        ("memory", memory(&gauge)),
        ("descriptors", descriptors()),
    ];
    match try_a_store(launcher) {
        Ok(trial) => outcomes.extend([
            ("store", working_store(trial.returns_memory)),
            ("huge pages", huge_pages(trial.has_huge_pages)),
        ]),
        Err(why) => outcomes.push(("store", (Status::Fail, why.to_string(), None))),
    }
    let check = |(name, (status, detail, fix))| Check { name, status, detail, fix };
    outcomes.into_iter().map(check).collect()
}

fn dev_shm(gauge: &Gauge) -> Outcome {
    let path = Path::new("/dev/shm");
    let enlarge = |used_bytes: u64| {
        let wanted_bytes = (gauge.capacity_bytes() / 2).clamp(2 * GIB, 8 * GIB);
        Some(Fix::Shm { gib: wanted_bytes / GIB + used_bytes / GIB })
    };
    let usage = match fs::access(path, Access::WRITE_OK).and_then(|()| fs::statvfs(path)) {
        Ok(usage) if !usage.f_flag.contains(StatVfsMountFlags::RDONLY) => usage,
        unusable => {
            let why = unusable.err().unwrap_or(rustix::io::Errno::ROFS);
            let detail = format!("cannot be written: {why}. No loader can make its semaphores.");
            return (Status::Fail, detail, enlarge(0));
        }
    };
    if usage.f_blocks == 0 {
        return (Status::Ok, "has no size limit".into(), None);
    }
    let [size_bytes, free_bytes] =
        [usage.f_blocks, usage.f_bavail].map(|blocks| blocks.saturating_mul(usage.f_frsize));
    let used_bytes = size_bytes.saturating_sub(free_bytes);
    let room = format!("{} free of {}", Size(free_bytes), Size(size_bytes));
    let hint = if used_bytes > free_bytes { " `ebbtide explain` shows what fills it." } else { "" };
    let (status, harm) = match free_bytes {
        ..SEMAPHORE_BYTES => (Status::Fail, "too little even for a loader's semaphores"),
        // A size of 1G, in powers of ten, is as good.
        bytes if bytes < ENOUGH_SHM_BYTES / 10 * 9 => {
            (Status::Warn, "too little for NCCL, or for a loader without ebbtide")
        }
        _ => return (Status::Ok, room, None),
    };
    (status, format!("{room}: {harm}.{hint}"), enlarge(used_bytes))
}

fn memory(gauge: &Gauge) -> Outcome {
    let headroom = gauge.read();
    let whose = if headroom.in_cgroup { "the cgroup's limit of" } else { "the machine's" };
    let (free, capacity) = (Size(headroom.free_bytes), Size(headroom.capacity_bytes));
    let room = format!("{free} usable of {whose} {capacity}");
    if headroom.free_bytes >= ENOUGH_MEMORY_BYTES {
        return (Status::Ok, room, None);
    }
    let gib = (2 * headroom.capacity_bytes.div_ceil(GIB)).max(4);
    let detail = format!("{room}: workers may be killed. `ebbtide explain` shows what uses it.");
    (Status::Warn, detail, headroom.in_cgroup.then_some(Fix::Memory { gib }))
}

fn descriptors() -> Outcome {
    let limit = getrlimit(Resource::Nofile);
    match limit.current {
        None => (Status::Ok, "no limit".into(), None),
        Some(count @ ENOUGH_DESCRIPTORS..) => {
            (Status::Ok, format!("{count} for each process"), None)
        }
        Some(count) => {
            let detail = format!(
                "{count} for each process: torch without ebbtide takes one for each tensor."
            );
            let count = limit.maximum.filter(|most| *most >= ENOUGH_DESCRIPTORS).unwrap_or(65_536);
            (Status::Warn, detail, Some(Fix::Descriptors { count: count.min(65_536) }))
        }
    }
}

struct Trial {
    has_huge_pages: bool,
    returns_memory: bool,
}

fn try_a_store(launcher: &Launcher) -> Result<Trial, Box<dyn std::error::Error>> {
    let (config, deadline) = (Config::default(), Deadline::after(TRIAL_TIMEOUT));
    let session = Job::new(config.clone())?.start_store(config, launcher, deadline)?;
    let store = Store::from_session(session).with_timeout(TRIAL_TIMEOUT);
    let mut draft = store.create(TRIAL_BYTES)?;
    draft.fill(0xeb);
    let view = store.get(&draft.seal()?)?;
    if view.len() != TRIAL_BYTES || view.iter().any(|byte| *byte != 0xeb) {
        return Err("gave back other bytes than it was given".into());
    }
    let rollup = read_text(Path::new("/proc/self/smaps_rollup")).unwrap_or_default();
    let has_huge_pages = field(&rollup, "ShmemPmdMapped:").is_some_and(|kib| kib >= 2 * MIB / 1024);
    drop(view);
    store.trim()?;
    Ok(Trial { has_huge_pages, returns_memory: store.stats()?.backed_bytes < TRIAL_BYTES as u64 })
}

fn working_store(returns_memory: bool) -> Outcome {
    if returns_memory {
        return (Status::Ok, "starts, and gives back what it is given".into(), None);
    }
    let detail = "works, but keeps its peak: this kernel or sandbox punches no holes in files.";
    (Status::Warn, detail.into(), None)
}

fn huge_pages(are_available: bool) -> Outcome {
    if are_available {
        return (Status::Ok, "the store gets them".into(), None);
    }
    let setting = read_text(Path::new("/sys/kernel/mm/transparent_hugepage/shmem_enabled"));
    let why = match setting {
        Some(setting) if setting.contains("[deny]") => "shmem_enabled is \"deny\" on the host",
        Some(setting) if !setting.contains("[never]") && !setting.contains("[advise]") => {
            let detail = "the host imposes them, so the store takes only those that it fills.";
            return (Status::Note, detail.into(), None);
        }
        _ => "they take Linux 6.1, transparent huge pages, and unfragmented memory",
    };
    (Status::Note, format!("none, so new memory is slower: {why}."), None)
}
