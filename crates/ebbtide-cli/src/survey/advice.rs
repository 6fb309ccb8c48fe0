//! The command that frees each large holder. Nothing here runs one.

use std::cmp::Reverse;
use std::fmt;

use ebbtide::Size;
use ebbtide::internal::Inventory;
use ebbtide_census::{Item, Kind, Line, Place, Segment};

use super::stores::Survey;
use crate::wording::{brief, counted, joined, quoted, shown};

/// A holder is large from this size, or from a fiftieth of the limit if that is less.
const LARGE_BYTES: u64 = 128 << 20;
const MOST_PROCESSES: usize = 3;
const MOST_SEGMENTS: usize = 6;
const COMMAND_CHARS: usize = 40;

pub(crate) struct Advice {
    pub bytes: u64,
    pub command: String,
    /// What else the command does. Safe for a terminal.
    pub effect: String,
}

impl fmt::Display for Advice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>10}  {}  # {}", Size(self.bytes), self.command, self.effect)
    }
}

pub(crate) fn largest_holders(survey: &Survey) -> Vec<Advice> {
    let census = &survey.census;
    let limit_bytes = census.cgroup.as_ref().and_then(|cgroup| cgroup.limit_bytes);
    let large_bytes = LARGE_BYTES.min(limit_bytes.unwrap_or(census.machine.total_bytes) / 50);
    let (mut heaps, mut segments, mut others) = (Vec::new(), Vec::new(), Vec::new());
    let mut small_orphans = Vec::new();
    for (item, bytes) in census.machine.entries() {
        match item {
            Item::Process(index) => {
                let process = &census.processes[index];
                let caveat =
                    if process.shares_heap { "; relatives keep what they share" } else { "" };
                let effect = format!("ends {}{caveat}", brief(&process.command, COMMAND_CHARS));
                heaps.extend(kill(&[process.pid]).map(|command| Advice { bytes, command, effect }));
            }
            Item::Segment(index) => match &census.segments[index] {
                segment if bytes >= large_bytes => segments.extend(free(survey, segment, bytes)),
                segment if segment.kind == Kind::Orphan => small_orphans.push(bytes),
                _ => {}
            },
            Item::Line(Line::HugePagesFree) => others.push(Advice {
                bytes,
                command: "sysctl vm.nr_hugepages=0".into(),
                effect: "empties the pool of huge pages, as far as it is unused".into(),
            }),
            Item::Line(_) => {}
        }
    }
    others.push(Advice {
        bytes: small_orphans.iter().sum(),
        command: "ebbtide explain --json".into(),
        effect: format!(
            "has a command for each of {}",
            counted(small_orphans.len(), "small orphan", "small orphans")
        ),
    });
    let largest = |mut advice: Vec<Advice>, count| {
        advice.retain(|advice| advice.bytes >= large_bytes);
        advice.sort_by_key(|advice| Reverse(advice.bytes));
        advice.into_iter().take(count)
    };
    others.extend(largest(segments, MOST_SEGMENTS).chain(largest(heaps, MOST_PROCESSES)));
    largest(others, usize::MAX).collect()
}

/// The ways to free a segment of `bytes`, or parts of it.
pub(crate) fn free(survey: &Survey, segment: &Segment, bytes: u64) -> Vec<Advice> {
    let ends = || format!("ends {}", counted(segment.pids.len(), "process", "processes"));
    let and_kill = |removal: String| match kill(&segment.pids) {
        Some(kill) => Some((format!("{removal} && {kill}"), format!("deletes it, and {}", ends()))),
        None if segment.pids.is_empty() => Some((removal, "if nothing will need it again".into())),
        None => None,
    };
    let way = match &segment.place {
        _ if segment.kind == Kind::Ray => Some((
            "ebbtide ray trim".into(),
            "returns the pages of dropped objects, which Ray keeps; live ones stay".into(),
        )),
        Place::Keeper { pid, sockets } if !sockets.iter().any(|socket| socket.is_absolute()) => {
            let members: Vec<_> = segment.pids.iter().copied().filter(|id| id != pid).collect();
            let effect = "ends the job; its warm memory goes back unasked".into();
            kill(&members).map(|command| (command, effect))
        }
        Place::Keeper { pid, .. } => return free_served(survey, segment, *pid, bytes),
        Place::File(path) => and_kill(format!("rm {}", quoted(path))),
        Place::SystemV(id) => and_kill(format!("ipcrm -m {id}")),
        Place::Nowhere => kill(&segment.pids)
            .map(|command| (command, format!("{}, which frees {}", ends(), shown(&segment.name)))),
        Place::RestOf(_) => None,
    };
    Vec::from_iter(way.map(|(command, effect)| Advice { bytes, command, effect }))
}

fn free_served(survey: &Survey, segment: &Segment, keeper_pid: u32, bytes: u64) -> Vec<Advice> {
    let mut ways = Vec::new();
    for (store, stats) in survey.tenants_of(segment) {
        let mut offer = |bytes, command, effect: &str| {
            ways.extend((bytes > 0).then(|| Advice { bytes, command, effect: effect.into() }));
        };
        let socket = quoted(&store.socket);
        let effect = "returns warm memory, and loses nothing";
        offer(stats.warm_bytes, format!("ebbtide trim --socket {socket}"), effect);
        for object in store.inventory.objects.iter().filter(|object| object.holder_pids.is_empty())
        {
            if let Some(name) = object.name.as_deref().filter(|name| is_usable(name)) {
                let command = format!("ebbtide rm --socket {socket} -- {}", quoted(name));
                offer(object.bytes, command, "deletes an object that only its name keeps");
            }
        }
        for member in &store.inventory.members {
            if let Some((process, command)) =
                survey.member(store, member.pid).zip(kill(&[member.pid]))
            {
                let effect =
                    format!("ends {}, and its holds", brief(&process.command, COMMAND_CHARS));
                offer(member.bytes, command, &effect);
            }
        }
    }
    if ways.iter().map(|way| way.bytes).fold(0, u64::saturating_add) < bytes / 2 {
        let effect = format!("ends the store and its members; {keeper_pid} is its keeper");
        ways.extend(kill(&segment.pids).map(|command| Advice { bytes, command, effect }));
    }
    ways
}

/// Whether a listed name is surely whole, and fits in a command line.
fn is_usable(name: &str) -> bool {
    name.len() + size_of::<char>() <= Inventory::MAX_NAME_BYTES && !name.contains('\0')
}

/// `None` where that would end nothing, or the whole machine or container.
fn kill(pids: &[u32]) -> Option<String> {
    let pids: Vec<_> = pids.iter().copied().filter(|pid| *pid != std::process::id()).collect();
    (!pids.is_empty() && !pids.contains(&1)).then(|| format!("kill {}", joined(&pids, " ")))
}
