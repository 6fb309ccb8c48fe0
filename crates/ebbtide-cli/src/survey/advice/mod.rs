//! The command that frees each large holder. Nothing here runs one.

mod kill;
mod step;
mod stores;

use std::cmp::Reverse;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ebbtide_census::{Item, Kind, Line, Place, Process, Segment};
pub(crate) use step::Step;
use step::{holders, job_of};

use super::ray::RayStore;
use super::stores::Survey;
use crate::wording::{counted, quoted, shown};

/// A holder is large from this size, or from a fiftieth of the limit if that is less.
const LARGE_BYTES: u64 = 128 << 20;
const MOST_STEPS: usize = 10;
const MOST_ORPHANS: usize = 20;

pub(crate) struct Advice {
    /// Largest first.
    pub steps: Vec<Step>,
    /// How many more are large.
    pub left_out: usize,
}

pub(crate) fn largest_holders(survey: &Survey) -> Advice {
    let census = &survey.census;
    let limit_bytes = census.cgroup.as_ref().and_then(|cgroup| cgroup.limit_bytes);
    let large_bytes = LARGE_BYTES.min(limit_bytes.unwrap_or(census.machine.total_bytes) / 50);
    let (mut steps, mut small_orphans) = (Vec::new(), Vec::new());
    for (item, bytes) in census.machine.entries() {
        match item {
            Item::Process(index) if bytes >= large_bytes => {
                steps.extend(end_process(survey, &census.processes[index], bytes));
            }
            Item::Segment(index) => match &census.segments[index] {
                // A store may have grown since the census.
                segment
                    if bytes >= large_bytes || matches!(segment.place, Place::Keeper { .. }) =>
                {
                    steps.extend(free(survey, segment, bytes));
                }
                Segment { kind: Kind::Orphan, place: Place::File(path), .. } => {
                    small_orphans.push((Reverse(bytes), path.as_path()));
                }
                _ => {}
            },
            Item::Line(Line::HugePagesFree) => {
                let effect = "empties the pool of huge pages, as far as it is not used or reserved";
                let step = Step::new(bytes, &["sysctl vm.nr_hugepages=0".into()], effect);
                steps.extend(step.map(|step| step.at_most(true)));
            }
            _ => {}
        }
    }
    // One `kill` may free a heap, a segment and objects, none of which overlap.
    steps.sort_by(|a, b| (&a.command, b.bytes).cmp(&(&b.command, a.bytes)));
    steps.dedup_by(|smaller, kept| {
        let is_same =
            smaller.command == kept.command && !smaller.is_upper_bound && !kept.is_upper_bound;
        kept.bytes += if is_same { smaller.bytes } else { 0 };
        is_same
    });
    steps.retain(|step| step.bytes >= large_bytes);
    if small_orphans.iter().map(|(bytes, _)| bytes.0).sum::<u64>() >= large_bytes {
        steps.extend(remove_orphans(small_orphans));
    }
    steps.sort_by_key(|step| Reverse(step.bytes));
    let left_out = steps.len().saturating_sub(MOST_STEPS);
    steps.truncate(MOST_STEPS);
    Advice { steps, left_out }
}

fn end_process(survey: &Survey, process: &Process, heap_bytes: u64) -> Option<Step> {
    // A keeper's heap goes with its objects, which have advice of their own.
    if survey.stores.iter().any(|store| store.keeper_pid == Some(process.pid)) {
        return None;
    }
    let pids = holders(&[process.pid]);
    let bytes = process.sole_heap_bytes.map_or(heap_bytes, |bytes| bytes.min(heap_bytes));
    let step = Step::new(bytes, &kill::commands(&pids)?, format!("ends {}", job_of(survey, &pids)));
    Some(step?.at_most(process.sole_heap_bytes.is_none()))
}

fn remove_orphans(mut orphans: Vec<(Reverse<u64>, &Path)>) -> Option<Step> {
    let all = counted(orphans.len(), "small orphan", "small orphans");
    orphans.sort_unstable();
    let chosen = orphans.iter().filter(|(_, path)| is_only_name(path)).take(MOST_ORPHANS);
    let (sizes, words): (Vec<_>, Vec<_>) =
        chosen.map(|(bytes, path)| (bytes.0, quoted(path))).unzip();
    let effect = format!(
        "deletes {} of {all}; `ebbtide explain --json` has a command for each",
        words.len()
    );
    Step::new(sizes.iter().sum(), &[format!("rm {}", words.join(" "))], effect)
}

/// The ways to free a segment of `bytes`, or parts of it.
pub(crate) fn free(survey: &Survey, segment: &Segment, bytes: u64) -> Vec<Step> {
    let end_holders = |removal: Option<String>| {
        let pids = holders(&segment.pids);
        let effect = match (&removal, job_of(survey, &pids)) {
            (Some(_), _) if pids.is_empty() => "if nothing will need it again".into(),
            (Some(_), job) => format!("deletes it, and ends {job}"),
            (None, job) => format!("ends {job}, which frees {}", shown(&segment.name)),
        };
        let commands: Vec<_> = removal.into_iter().chain(kill::commands(&pids)?).collect();
        // A store whose keeper is out of sight outlasts its members.
        let has_unseen_holder = segment.kind == Kind::Store
            && survey.census.unseen.outside_processes
            || segment.kind == Kind::Tmpfs
                && survey.census.processes.iter().any(Process::is_closed);
        Some(Step::new(bytes, &commands, effect)?.at_most(has_unseen_holder))
    };
    Vec::from_iter(match &segment.place {
        // Its idle memory goes back unasked.
        _ if RayStore::of(segment).is_some() => None,
        _ if segment.kind == Kind::Ray => {
            let effect = "returns the pages of dropped objects, which Ray keeps; under \
                `ebbtide run --ray` it does so itself";
            Step::new(bytes, &["ebbtide ray trim".into()], effect).map(|step| step.at_most(true))
        }
        Place::Keeper { pid, .. } => return stores::steps(survey, segment, *pid, bytes),
        Place::File(path) if is_only_name(path) => {
            end_holders(Some(format!("rm {}", quoted(path))))
        }
        Place::SystemV(id) => end_holders(Some(format!("ipcrm -m {id}"))),
        Place::Nowhere => end_holders(None),
        Place::File(_) | Place::RestOf(_) => None,
    })
}

/// Whether the file is still there, and has no other link to keep it.
fn is_only_name(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|file| file.nlink() == 1)
}
