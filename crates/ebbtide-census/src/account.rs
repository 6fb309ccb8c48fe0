//! Making what a scan found add up to the kernel's totals.

use std::collections::BTreeMap;

use crate::processes::Process;
use crate::segments::Segment;
use crate::totals::{EnclosingCgroup, Totals};

/// The rows of `explain`, which add up to the total.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Category {
    /// Processes' anonymous memory.
    Heap,
    /// Shared memory, by segment.
    Shared,
    /// Copies of files.
    Cache,
    /// Slab, page tables and stacks.
    Kernel,
    /// The hugetlb pool, used or not.
    HugePages,
    /// In use, with no owner found.
    Unattributed,
    /// Not in use.
    Free,
}

impl Category {
    /// In the order that they are shown.
    pub const ALL: [Self; 7] = [
        Self::Heap,
        Self::Shared,
        Self::Cache,
        Self::Kernel,
        Self::HugePages,
        Self::Unattributed,
        Self::Free,
    ];

    /// As JSON and the metrics spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Heap => "heap",
            Self::Shared => "shared",
            Self::Cache => "cache",
            Self::Kernel => "kernel",
            Self::HugePages => "huge_pages",
            Self::Unattributed => "unattributed",
            Self::Free => "free",
        }
    }
}

/// Memory that belongs to no process or segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Line {
    /// Page cache that was used lately.
    ActiveCache,
    /// Page cache that goes first.
    InactiveCache,
    /// Page cache that cannot be reclaimed.
    LockedCache,
    /// Pages that are both in memory and in swap.
    SwapCache,
    /// Of directories and inodes, and reclaimable.
    KernelCaches,
    /// The rest of the kernel's.
    Kernel,
    /// The part of the hugetlb pool that is in use.
    HugePagesUsed,
    /// The rest of that pool.
    HugePagesFree,
    /// Of processes that the scan did not see.
    UnseenHeap,
    /// Of segments that the scan did not see.
    UnseenShared,
    /// In use, and in none of the kernel's counters.
    Uncounted,
    /// For a cgroup, what is left of its limit.
    Free,
}

/// What an entry of an account is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    /// An index into the census's processes.
    Process(usize),
    /// An index into its segments.
    Segment(usize),
    /// Neither of those.
    Line(Line),
}

impl Item {
    /// The row that it counts under.
    pub fn category(self) -> Category {
        use Line::*;
        match self {
            Self::Process(_) => Category::Heap,
            Self::Segment(_) => Category::Shared,
            Self::Line(ActiveCache | InactiveCache | LockedCache | SwapCache) => Category::Cache,
            Self::Line(KernelCaches | Kernel) => Category::Kernel,
            Self::Line(HugePagesUsed | HugePagesFree) => Category::HugePages,
            Self::Line(UnseenHeap | UnseenShared | Uncounted) => Category::Unattributed,
            Self::Line(Free) => Category::Free,
        }
    }
}

/// Invariant: the entries sum to `total_bytes`.
#[derive(Debug)]
pub struct Account {
    /// The machine's memory, or a cgroup's limit.
    pub total_bytes: u64,
    /// What the entries were fitted to.
    pub totals: Totals,
    entries: BTreeMap<Item, u64>,
}

type Shares = Vec<(Item, u64)>;

impl Account {
    /// Zero for an item that has no entry.
    pub fn bytes(&self, item: Item) -> u64 {
        self.entries.get(&item).copied().unwrap_or(0)
    }

    /// Each item, with its bytes.
    pub fn entries(&self) -> impl Iterator<Item = (Item, u64)> {
        self.entries.iter().map(|(item, bytes)| (*item, *bytes))
    }

    /// The sum of a category's entries.
    pub fn category_bytes(&self, category: Category) -> u64 {
        self.entries().filter(|(item, _)| item.category() == category).map(|(_, bytes)| bytes).sum()
    }

    pub(crate) fn of_machine(totals: Totals, processes: &[Process], segments: &[Segment]) -> Self {
        let heaps = heaps(processes.iter().enumerate(), totals.anonymous);
        let sizes = segments.iter().enumerate();
        let mut shared: Shares = sizes.map(|(at, part)| (Item::Segment(at), part.bytes)).collect();
        // A file's size includes its pages in swap, and the kernel does not say whose those are.
        let resident_bytes = sum(&shared).saturating_sub(totals.swap.used_bytes).max(totals.shared);
        shrink_to(&mut shared, resident_bytes);
        Self::settle(totals, heaps, shared)
    }

    /// The kernel does not say which cgroup pays for a file. Likeliest are the files that only
    /// its processes hold, then those that they share, then any unheld ones that fit.
    pub(crate) fn of_cgroup(
        cgroup: &EnclosingCgroup,
        machine: &Self,
        processes: &[Process],
        segments: &[Segment],
    ) -> Self {
        let members = processes.iter().enumerate().filter(|(_, p)| cgroup.pids.contains(&p.pid));
        let heaps = heaps(members, cgroup.totals.anonymous);
        let rank = |segment: &Segment| {
            let inside = segment.pids.iter().filter(|pid| cgroup.pids.contains(pid)).count();
            match (inside, segment.pids.len() - inside) {
                (1.., 0) => Some(0),
                (1.., _) => Some(1),
                (0, 0) => Some(2),
                (0, _) => None,
            }
        };
        let ranked = segments.iter().enumerate().filter_map(|(at, part)| Some((rank(part)?, at)));
        let mut ranked: Vec<_> = ranked.collect();
        ranked.sort_unstable();
        let mut left = cgroup.totals.shared;
        let shared = ranked.into_iter().filter_map(|(_, at)| {
            let bytes = machine.bytes(Item::Segment(at));
            // Nearly is enough: counters lag, and a held file may have been another's to pay for.
            let fits = bytes - bytes / 10 <= left;
            let charged = (fits || !segments[at].pids.is_empty()).then_some(bytes.min(left))?;
            left -= charged;
            Some((Item::Segment(at), charged))
        });
        Self::settle(cgroup.totals.clone(), heaps, shared.collect())
    }

    fn settle(totals: Totals, heaps: Shares, shared: Shares) -> Self {
        let total_bytes = totals.used.saturating_add(totals.free);
        let active = totals.active_cache.min(totals.cache);
        let inactive = totals.inactive_cache.min(totals.cache - active);
        // The counters are read after the scan, so the parts may exceed the whole: most often
        // because a process has freed memory in between. The last lines give way first.
        let lines = [
            (Line::HugePagesUsed, totals.huge_pages_used),
            (Line::HugePagesFree, totals.huge_pages_free),
            (Line::Kernel, totals.kernel),
            (Line::KernelCaches, totals.kernel_caches),
            (Line::UnseenShared, totals.shared.saturating_sub(sum(&shared))),
            (Line::UnseenHeap, totals.anonymous.saturating_sub(sum(&heaps))),
            (Line::ActiveCache, active),
            (Line::InactiveCache, inactive),
            (Line::LockedCache, totals.cache - active - inactive),
            (Line::Free, totals.free),
            // Those of its pages that are mapped have been counted already, as heap.
            (Line::SwapCache, totals.swap_cache),
            (Line::Uncounted, u64::MAX),
        ];
        let lines = lines.map(|(line, bytes)| (Item::Line(line), bytes));
        let (mut left, mut entries) = (total_bytes, BTreeMap::new());
        for (item, bytes) in shared.into_iter().chain(heaps).chain(lines) {
            let bytes = bytes.min(left);
            left -= bytes;
            entries.extend((bytes > 0).then_some((item, bytes)));
        }
        Self { total_bytes, totals, entries }
    }
}

/// Heaps whose figures count shared pages in full divide what the others leave of the total.
fn heaps<'a>(processes: impl Iterator<Item = (usize, &'a Process)>, total_bytes: u64) -> Shares {
    let (mut exact, mut overstated) = (Shares::new(), Shares::new());
    for (index, process) in processes {
        let shares = if process.is_overstated { &mut overstated } else { &mut exact };
        shares.push((Item::Process(index), process.heap_bytes));
    }
    shrink_to(&mut overstated, total_bytes.saturating_sub(sum(&exact)));
    [exact, overstated].concat()
}

fn sum(shares: &Shares) -> u64 {
    shares.iter().map(|(_, bytes)| *bytes).fold(0, u64::saturating_add)
}

fn shrink_to(shares: &mut Shares, most_bytes: u64) {
    let whole = sum(shares);
    if whole > most_bytes {
        for (_, bytes) in shares {
            let share = u128::from(*bytes) * u128::from(most_bytes) / u128::from(whole);
            *bytes = share.try_into().unwrap_or(most_bytes);
        }
    }
}
