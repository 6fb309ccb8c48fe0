//! The table whose rows add up.

use std::cmp::Reverse;

use ebbtide::{Size, Stats};
use ebbtide_census::{Account, Category, Census, Item, Kind, Line, Place, Segment};

use crate::survey::Survey;
use crate::survey::ray::RayStore;
use crate::wording::{brief, counted, shown};

/// Holders named in a category, for the machine and again for the cgroup.
const NAMED_ON_MACHINE: usize = 5;
const NAMED_IN_CGROUP: usize = 3;
const LEAST_NAMED_BYTES: u64 = 1 << 20;
const COMMAND_CHARS: usize = 60;
const HOLDER_CHARS: usize = 24;

pub(crate) struct Row {
    pub label: String,
    pub machine_bytes: u64,
    pub cgroup_bytes: Option<u64>,
    /// Safe for a terminal.
    pub note: String,
}

impl Row {
    fn new(census: &Census, label: &str, note: &str, bytes: impl Fn(&Account) -> u64) -> Self {
        Self {
            label: label.into(),
            machine_bytes: bytes(&census.machine),
            cgroup_bytes: census.cgroup.as_ref().map(|cgroup| bytes(&cgroup.account)),
            note: note.into(),
        }
    }

    fn line(&self, indent: &str) -> String {
        let size = |bytes| if bytes == 0 { "-".into() } else { Size(bytes).to_string() };
        let label = format!("{indent}{}", self.label);
        columns(&label, &size(self.machine_bytes), self.cgroup_bytes.map(size), &self.note)
    }
}

fn columns(label: &str, machine: &str, cgroup: Option<String>, note: &str) -> String {
    let cgroup = cgroup.map_or_else(String::new, |text| format!("{text:>12}"));
    format!("{label:<15}{machine:>11}{cgroup}  {note}").trim_end().into()
}

/// Each category with its largest parts, and then the total.
pub(crate) fn table(survey: &Survey) -> Vec<String> {
    let census = &survey.census;
    let mut lines =
        vec![columns("", "machine", census.cgroup.as_ref().map(|_| "cgroup".into()), "")];
    for category in Category::ALL {
        let (whole, parts) = every_row(survey, category, NAMED_ON_MACHINE);
        if category != Category::HugePages || !parts.is_empty() {
            lines.push(whole.line(""));
            lines.extend(parts.iter().map(|part| part.line("  ")));
        }
    }
    let note = census.cgroup.as_ref().map_or_else(String::new, |cgroup| {
        let has = if cgroup.limit_bytes.is_some() { "the limit of" } else { "no limit on" };
        format!("{has} {}", shown(&cgroup.directory))
    });
    lines.push(Row::new(census, "total", &note, |account| account.total_bytes).line(""));
    let note = match census.machine.totals.swap.total_bytes {
        None | Some(0) => "none is set up".into(),
        Some(bytes) => format!("of {}; not in memory, so not in the total", Size(bytes)),
    };
    lines.push(Row::new(census, "swap", &note, |account| account.totals.swap.used_bytes).line(""));
    lines
}

/// A category's row, and rows that add up to it: about `named` holders, and one for the rest.
pub(crate) fn every_row(survey: &Survey, category: Category, named: usize) -> (Row, Vec<Row>) {
    let census = &survey.census;
    let (label, note) = describe_category(category);
    let whole = Row::new(census, label, note, |account| account.category_bytes(category));
    let cgroup = census.cgroup.as_ref().map(|cgroup| &cgroup.account);
    let largest_in = |account: &Account| {
        let mut parts: Vec<_> =
            account.entries().filter(|(item, _)| item.category() == category).collect();
        parts.sort_by_key(|(_, bytes)| Reverse(*bytes));
        parts
    };
    let (on_machine, in_cgroup) = (largest_in(&census.machine), cgroup.map(largest_in));
    let leaders = on_machine.iter().take(named);
    let leaders = leaders.chain(in_cgroup.iter().flatten().take(NAMED_IN_CGROUP));
    let mut items = Vec::new();
    for &(item, bytes) in leaders {
        let is_named = bytes >= LEAST_NAMED_BYTES || matches!(item, Item::Line(_));
        if is_named && item != Item::Line(Line::Free) && !items.contains(&item) {
            items.push(item);
        }
    }
    let row = |item: &Item| {
        let (label, note) = describe(survey, *item);
        let whole = || vec![Row::new(census, &label, &note, |account| account.bytes(*item))];
        tenant_rows(survey, *item).or_else(|| ray_rows(census, *item)).unwrap_or_else(whole)
    };
    let mut parts: Vec<_> = items.iter().flat_map(row).collect();
    let rest = on_machine.iter().filter(|(item, _)| !items.contains(item)).count();
    if rest > 0 && category != Category::Free {
        let label = format!("{rest} {}", if items.is_empty() { "small" } else { "more" });
        parts.push(Row::new(census, &label, "", |account| {
            let named_bytes: u64 = items.iter().map(|item| account.bytes(*item)).sum();
            account.category_bytes(category) - named_bytes
        }));
    }
    (whole, parts)
}

/// If tenants share the store of `item`, a row for each. They divide its bytes as they report them.
fn tenant_rows(survey: &Survey, item: Item) -> Option<Vec<Row>> {
    let Item::Segment(index) = item else { return None };
    let mut tenants =
        survey.stats_of(&survey.census.segments[index]).filter(|all| all.len() > 1)?;
    tenants.sort_by_key(|(_, stats)| Reverse(stats.backed_bytes));
    let weight = |stats: &Stats| u128::from(stats.backed_bytes.max(1));
    let (whole, mut before) = (tenants.iter().map(|(_, stats)| weight(stats)).sum::<u128>(), 0);
    let rows = tenants.iter().map(|(store, stats)| {
        let bounds = [before, before + weight(stats)];
        before = bounds[1];
        let note = format!(
            "tenant {} at {}: {}",
            shown(&stats.tenant),
            shown(&store.socket),
            states(stats)
        );
        Row::new(&survey.census, Kind::Store.name(), &note, |account| {
            let [from, to] = bounds.map(|bound| u128::from(account.bytes(item)) * bound / whole);
            (to - from).try_into().unwrap_or(0)
        })
    });
    Some(rows.collect())
}

/// If `item` is the store of a node under `run --ray`, a row for what is live and one for the rest.
fn ray_rows(census: &Census, item: Item) -> Option<Vec<Row>> {
    let Item::Segment(index) = item else { return None };
    let RayStore { raylet_pid, live_bytes, returned_bytes, .. } =
        RayStore::of(&census.segments[index])?;
    let live = |account: &Account| account.bytes(item).min(live_bytes);
    let warm = |account: &Account| account.bytes(item) - live(account);
    let returned = format!("; {} more is returned", Size(returned_bytes));
    Some(vec![
        Row::new(census, Kind::Ray.name(), &format!("live, in raylet {raylet_pid}"), live),
        Row::new(
            census,
            Kind::Ray.name(),
            &format!("warm, in raylet {raylet_pid}{returned}"),
            warm,
        ),
    ])
}

fn states(stats: &Stats) -> String {
    let mut in_memory = format!("{} live, {} warm", Size(stats.live_bytes), Size(stats.warm_bytes));
    if stats.cached_bytes > 0 {
        in_memory += &format!(", {} cached", Size(stats.cached_bytes));
    }
    match stats.spilled_bytes {
        0 => in_memory,
        bytes => format!("{in_memory}; {} spilled to disk", Size(bytes)),
    }
}

fn describe_category(category: Category) -> (&'static str, &'static str) {
    match category {
        Category::Heap => ("heap", "private memory; forked pages count once"),
        Category::Shared => ("shared", "whether or not it is in anyone's RSS"),
        Category::Cache => ("cache", "copies of files; reclaimable"),
        Category::Kernel => ("kernel", ""),
        Category::HugePages => ("huge pages", "the hugetlb pool, which nothing else can use"),
        Category::Unattributed => ("unattributed", "in use, with no owner found"),
        Category::Free => ("free", ""),
    }
}

fn describe(survey: &Survey, item: Item) -> (String, String) {
    let census = &survey.census;
    let (label, note) = match item {
        Item::Process(index) => {
            let process = &census.processes[index];
            return (format!("pid {}", process.pid), brief(process, COMMAND_CHARS));
        }
        Item::Segment(index) => {
            let segment = &census.segments[index];
            return (segment.kind.name().into(), describe_segment(survey, segment));
        }
        Item::Line(line) => match line {
            Line::ActiveCache => ("active", "\"used\" to docker stats, kubectl top and older Rays"),
            Line::InactiveCache => ("inactive", ""),
            Line::LockedCache => ("locked", "by mlock or ramfs, and so not reclaimable"),
            Line::SwapCache => ("swap cache", "pages that are in swap as well"),
            Line::KernelCaches => ("caches", "of directories and inodes; reclaimable"),
            Line::Kernel => ("fixed", "page tables, stacks and other bookkeeping"),
            Line::HugePagesUsed => ("in use", ""),
            Line::HugePagesFree => ("unused", ""),
            Line::UnseenHeap => ("heap", "of processes out of sight, or that changed mid-scan"),
            Line::UnseenShared => {
                ("shared", "held out of sight, by a driver, or by descriptors in transit")
            }
            Line::Uncounted => ("other", "in no kernel counter: drivers, GPUs, network buffers"),
            Line::Free => ("free", ""),
        },
    };
    (label.into(), note.into())
}

fn describe_segment(survey: &Survey, segment: &Segment) -> String {
    let name = shown(&segment.name);
    let holders = match (&segment.place, &segment.pids[..]) {
        (Place::RestOf(_), _) => return format!("files in {name} that are out of sight"),
        (_, []) if segment.kind == Kind::Orphan => "nobody has it open".into(),
        (_, []) => "no holder seen".into(),
        (Place::Keeper { .. }, pids) => match survey.stats_of(segment).as_deref() {
            Some([(_, stats)]) => states(stats),
            _ => format!("{}; it did not answer", counted(pids.len(), "process", "processes")),
        },
        (_, [first, rest @ ..]) => {
            let process = survey.census.process(*first);
            let command = process.map(|process| brief(process, HOLDER_CHARS));
            let more =
                if rest.is_empty() { "".into() } else { format!(" and {} more", rest.len()) };
            format!("held by pid {first} ({}){more}", command.unwrap_or_default())
        }
    };
    let caveat = if segment.is_lower_bound { "; may be larger" } else { "" };
    format!("{name}: {holders}{caveat}")
}

/// What the scan could not see, and what would let it.
pub(crate) fn blind_spots(census: &Census) -> Vec<String> {
    let closed = census.processes.iter().filter(|process| process.is_closed()).count();
    let bounded = census.segments.iter().filter(|segment| segment.is_lower_bound).count();
    let closed_directories = census.unseen.unreadable_directories;
    let cure = if rustix::process::geteuid().is_root() {
        "In a container, add SYS_PTRACE."
    } else {
        "Run as root."
    };
    let spots = [
        (
            census.unseen.outside_processes,
            "Processes outside this container, or hidden by /proc.".into(),
        ),
        (
            closed > 0,
            format!(
                "The files and exact heaps of {}. {cure}",
                counted(closed, "process", "processes")
            ),
        ),
        (
            bounded > 0,
            format!(
                "Pages that nobody has touched, in {} with no descriptor. That takes SYS_ADMIN.",
                counted(bounded, "segment", "segments")
            ),
        ),
        (
            closed_directories > 0,
            format!(
                "The files in {}.",
                counted(closed_directories, "closed tmpfs directory", "closed tmpfs directories")
            ),
        ),
        (
            census.unseen.too_many_files,
            "Some tmpfs files, of which there are too many to list.".into(),
        ),
    ];
    spots.into_iter().filter_map(|(applies, text)| applies.then_some(text)).collect()
}
