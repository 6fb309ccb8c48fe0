//! The kernel's own figures for the machine and for a cgroup, in one vocabulary.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use ebbtide_memory::internal::{Cgroup, field, read_text};

/// All in bytes. None overlaps another, except as noted.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// All that is not free, and so overlaps the rest.
    pub used: u64,
    /// Not in use.
    pub free: u64,
    /// Processes' heaps and stacks.
    pub anonymous: u64,
    /// Files of a tmpfs, and all other shared memory.
    pub shared: u64,
    /// Without shared memory, which the kernel's figure includes.
    pub cache: u64,
    /// Part of `cache`, as is `inactive_cache`.
    pub active_cache: u64,
    /// The part of `cache` that goes first.
    pub inactive_cache: u64,
    /// Both in memory and in swap.
    pub swap_cache: u64,
    /// The kernel's reclaimable memory.
    pub kernel_caches: u64,
    /// The rest of the kernel's.
    pub kernel: u64,
    /// The part of the hugetlb pool that is in use.
    pub huge_pages_used: u64,
    /// The rest of that pool.
    pub huge_pages_free: u64,
    /// What is not in memory.
    pub swap: Swap,
}

/// On disk or compressed, and so no part of any total.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Swap {
    /// What has been swapped out.
    pub used_bytes: u64,
    /// `None` for a cgroup.
    pub total_bytes: Option<u64>,
}

impl Totals {
    /// Also returns `MemAvailable`.
    pub(crate) fn of_machine(proc: &Path) -> io::Result<(Self, u64)> {
        let meminfo = fs::read_to_string(proc.join("meminfo"))?;
        let count = |key: &str| field(&meminfo, &format!("{key}:"));
        let bytes = |key: &str| count(key).unwrap_or(0).saturating_mul(1024);
        let sum = |keys: &[&str]| keys.iter().map(|key| bytes(key)).fold(0, u64::saturating_add);
        let total = bytes("MemTotal");
        if total == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "meminfo has no MemTotal"));
        }
        let free = bytes("MemFree").saturating_add(free_on_cpu_lists(proc)).min(total);
        let pool = |key| count(key).unwrap_or(0).saturating_mul(bytes("Hugepagesize"));
        let huge_pages = bytes("Hugetlb").max(pool("HugePages_Total"));
        let kernel = ["SUnreclaim", "PageTables", "SecPageTables", "Percpu", "Zswap", "Balloon"];
        let totals = Self {
            used: total - free,
            free,
            anonymous: bytes("AnonPages"),
            shared: bytes("Shmem"),
            cache: sum(&["Cached", "Buffers"]).saturating_sub(bytes("Shmem")),
            active_cache: bytes("Active(file)"),
            inactive_cache: bytes("Inactive(file)"),
            swap_cache: bytes("SwapCached"),
            kernel_caches: bytes("KReclaimable").max(bytes("SReclaimable")),
            // Stacks come from vmalloc, whose figure is zero before Linux 5.3.
            kernel: sum(&kernel).saturating_add(bytes("VmallocUsed").max(bytes("KernelStack"))),
            huge_pages_used: huge_pages.saturating_sub(pool("HugePages_Free")),
            huge_pages_free: pool("HugePages_Free"),
            swap: Swap {
                used_bytes: bytes("SwapTotal").saturating_sub(bytes("SwapFree")),
                total_bytes: Some(bytes("SwapTotal")),
            },
        };
        Ok((totals, bytes("MemAvailable")))
    }

    pub(crate) fn of_outermost_cgroup(root: &Path) -> Option<Self> {
        Self::of_cgroup(Cgroup::with_ancestors(root).last()?)
    }

    fn of_cgroup(cgroup: &Cgroup) -> Option<Self> {
        let used = cgroup.usage_bytes()?;
        let stat = read_text(&cgroup.directory.join("memory.stat"))?;
        let prefix = if cgroup.is_v1 { "total_" } else { "" };
        let bytes = |key: &str| field(&stat, &format!("{prefix}{key}")).unwrap_or(0);
        let sum = |keys: &[&str]| keys.iter().map(|key| bytes(key)).fold(0, u64::saturating_add);
        let mut totals = Self {
            used,
            shared: bytes("shmem"),
            active_cache: bytes("active_file"),
            inactive_cache: bytes("inactive_file"),
            swap_cache: bytes("swapcached"),
            ..Self::default()
        };
        if cgroup.is_v1 {
            totals.anonymous = bytes("rss");
            totals.cache = bytes("cache").saturating_sub(totals.shared);
            totals.kernel = cgroup.number("memory.kmem.usage_in_bytes").unwrap_or(0);
            totals.swap.used_bytes = bytes("swap");
        } else {
            totals.anonymous = bytes("anon");
            totals.cache = bytes("file").saturating_sub(totals.shared);
            totals.kernel_caches = bytes("slab_reclaimable");
            // `kernel` came with Linux 5.18.
            let parts = sum(&["kernel_stack", "pagetables", "percpu", "slab"]);
            let kernel = bytes("kernel").max(parts).saturating_add(bytes("sock"));
            totals.kernel = kernel.saturating_sub(totals.kernel_caches);
            totals.huge_pages_used = bytes("hugetlb");
            totals.swap.used_bytes = cgroup.number("memory.swap.current").unwrap_or(0);
        }
        Some(totals)
    }
}

/// Each CPU keeps freed pages at hand, which `MemFree` leaves out. They can reach gigabytes.
fn free_on_cpu_lists(proc: &Path) -> u64 {
    let zones = read_text(&proc.join("zoneinfo")).unwrap_or_default();
    let pages = zones.lines().filter_map(|line| field(line, "count:")).fold(0, u64::saturating_add);
    pages.saturating_mul(rustix::param::page_size() as u64)
}

/// The cgroup to report on.
pub(crate) struct EnclosingCgroup {
    pub directory: PathBuf,
    pub limit_bytes: Option<u64>,
    pub totals: Totals,
    /// Its processes, and those of the cgroups below it.
    pub pids: BTreeSet<u32>,
}

impl EnclosingCgroup {
    pub(crate) fn find(root: &Path) -> Option<Self> {
        let chain = Cgroup::with_ancestors(root);
        let cgroup = chain
            .iter()
            .filter(|cgroup| cgroup.usage_bytes().is_some())
            .min_by_key(|cgroup| cgroup.limit_bytes().unwrap_or(u64::MAX))?;
        if cgroup.is_v1_root() {
            return None;
        }
        let mut totals = Totals::of_cgroup(cgroup)?;
        let limit_bytes = cgroup.limit_bytes();
        totals.free = limit_bytes.map_or(0, |limit| limit.saturating_sub(totals.used));
        let mut pids = BTreeSet::new();
        collect_members(&cgroup.directory, &mut pids);
        Some(Self { directory: cgroup.directory.components().collect(), limit_bytes, totals, pids })
    }
}

fn collect_members(directory: &Path, pids: &mut BTreeSet<u32>) {
    let members = read_text(&directory.join("cgroup.procs")).unwrap_or_default();
    pids.extend(members.lines().filter_map(|pid| pid.parse::<u32>().ok()));
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            collect_members(&entry.path(), pids);
        }
    }
}
