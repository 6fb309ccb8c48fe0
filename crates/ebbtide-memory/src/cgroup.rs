//! Finding and reading memory cgroups, v1 and v2.

use std::path::{Path, PathBuf};

use crate::headroom::Headroom;
use crate::mountinfo::Mount;
use crate::text::{field, read_bytes, read_text};

/// v1 spells "no limit" as a number near `i64::MAX`.
const UNLIMITED_FROM_BYTES: u64 = 1 << 60;

/// What a cgroup version calls each figure.
struct Vocabulary {
    limits: &'static [&'static str],
    usage: &'static str,
    /// `file` and `cache` would include shared memory, which the kernel cannot drop.
    reclaimable: [&'static str; 2],
}

const V1: Vocabulary = Vocabulary {
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_inactive_file", "total_active_file"],
};

/// Past `memory.high` the kernel stalls a process that has nothing to reclaim.
const V2: Vocabulary = Vocabulary {
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    reclaimable: ["inactive_file", "active_file"],
};

/// A memory cgroup, of either version.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// Where its files are.
    pub directory: PathBuf,
    /// Whether they have the names of version 1.
    pub is_v1: bool,
    /// Whether it is the top of its mount, which in a container hides the cgroups above.
    is_outermost: bool,
}

impl Cgroup {
    /// This process's memory cgroup and those above it, as far as they are mounted.
    pub fn with_ancestors(root: &Path) -> Vec<Self> {
        Self::of_process(root, None)
    }

    pub(crate) fn of_process(root: &Path, pid: Option<u32>) -> Vec<Self> {
        let process = pid.map_or("self".into(), |pid| pid.to_string());
        Self::locate(root, &process, "memory").unwrap_or_default()
    }

    /// As [`Self::with_ancestors`], for the processor. Only [`Self::quota_cores`] applies to these.
    pub fn for_cpu(root: &Path) -> Vec<Self> {
        Self::locate(root, "self", "cpu").unwrap_or_default()
    }

    fn locate(root: &Path, process: &str, controller: &str) -> Option<Vec<Self>> {
        let memberships = read_text(&root.join("proc").join(process).join("cgroup"))?;
        let path_of = |controller: &str| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == controller).then_some(path)
            })
        };
        let (path, is_v1) = match path_of(controller) {
            Some(path) => (path, true),
            None => (path_of("")?, false),
        };
        let mountinfo = read_bytes(&root.join("proc/self/mountinfo"))?;
        let has_controller = |mount: &Mount| match is_v1 {
            true => mount.kind == b"cgroup" && mount.has_option(controller),
            false => mount.kind == b"cgroup2",
        };
        let mounts = Mount::all(&mountinfo).filter(has_controller);
        let mounts: Vec<_> = mounts.map(|mount| (mount.root(), mount.point())).collect();
        let directory_of = |point: &Path| root.join(point.strip_prefix("/").unwrap_or(point));
        let (point, below) = mounts
            .iter()
            .filter_map(|(top, point)| Some((point, Path::new(path).strip_prefix(top).ok()?)))
            // A mount stays listed when another covers it.
            .find(|(point, below)| directory_of(point).join(below).is_dir())
            // A container may be shown a path from outside its own mount.
            .or_else(|| Some((&mounts.first()?.1, Path::new(""))))?;
        let cgroup = |part: &Path| Self {
            directory: directory_of(point).join(part),
            is_v1,
            is_outermost: part.as_os_str().is_empty(),
        };
        Some(below.ancestors().map(cgroup).collect())
    }

    fn vocabulary(&self) -> &'static Vocabulary {
        if self.is_v1 { &V1 } else { &V2 }
    }

    /// The value in one of the cgroup's files.
    pub fn number(&self, file: &str) -> Option<u64> {
        read_text(&self.directory.join(file))?.trim().parse().ok()
    }

    /// The least of its limits, or `None` if it has none.
    pub fn limit_bytes(&self) -> Option<u64> {
        let limits = self.vocabulary().limits.iter().filter_map(|file| self.number(file));
        limits.chain(self.hidden_limit_bytes()).min().filter(|limit| *limit < UNLIMITED_FROM_BYTES)
    }

    /// The least limit of the ancestors that are out of sight. Only v1 tells it.
    fn hidden_limit_bytes(&self) -> Option<u64> {
        let has_hidden_ancestors = self.is_v1 && self.is_outermost && !self.is_v1_root();
        let stat =
            has_hidden_ancestors.then(|| read_text(&self.directory.join("memory.stat")))??;
        field(&stat, "hierarchical_memory_limit")
    }

    /// The root is the machine, and only it has this file.
    pub fn is_v1_root(&self) -> bool {
        self.directory.join("release_agent").exists()
    }

    /// How many cores' worth of time it may use, if that is limited.
    pub fn quota_cores(&self) -> Option<f64> {
        let (quota, period) = if self.is_v1 {
            (self.number("cpu.cfs_quota_us")?, self.number("cpu.cfs_period_us")?)
        } else {
            let text = read_text(&self.directory.join("cpu.max"))?;
            let (quota, period) = text.trim().split_once(' ')?;
            (quota.parse().ok()?, period.parse().ok()?)
        };
        Some(quota as f64 / period as f64)
    }

    /// How many of its processes the OOM killer has taken.
    pub fn oom_kills(&self) -> Option<u64> {
        let file = if self.is_v1 { "memory.oom_control" } else { "memory.events" };
        field(&read_text(&self.directory.join(file))?, "oom_kill")
    }

    /// What it is charged for, page cache included.
    pub fn usage_bytes(&self) -> Option<u64> {
        self.number(self.vocabulary().usage)
    }

    /// `None` where this cgroup sets no limit.
    pub(crate) fn headroom(&self) -> Option<Headroom> {
        let (limit, usage) = (self.limit_bytes()?, self.usage_bytes()?);
        let stat = read_text(&self.directory.join("memory.stat")).unwrap_or_default();
        let cache = self.vocabulary().reclaimable.iter().filter_map(|key| field(&stat, key));
        // v2 only. Reading a million files leaves a gigabyte of these, not all of which can go.
        let inodes_and_names = field(&stat, "slab_reclaimable").map(|bytes| bytes / 2);
        let pinned = cache.chain(inodes_and_names).fold(usage, u64::saturating_sub);
        Some(Headroom::less_margin(limit.saturating_sub(pinned), limit, true))
    }
}
