//! The command that frees each large holder. Nothing here runs one.

use std::cmp::Reverse;
use std::fmt;

use ebbtide::Size;
use ebbtide_census::{Item, Kind, Line, Place, Segment};

use crate::survey::Survey;
use crate::text::{brief, counted, joined, quoted, shown};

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
                let effect = format!("ends {}", brief(&process.command, COMMAND_CHARS));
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

/// The ways to free a segment of `bytes`, gentlest first.
pub(super) fn free(survey: &Survey, segment: &Segment, bytes: u64) -> Vec<Advice> {
    let ends = || format!("ends {}", counted(segment.pids.len(), "process", "processes"));
    let and_kill = |removal: String| match kill(&segment.pids) {
        Some(kill) => Some((format!("{removal} && {kill}"), format!("deletes it, and {}", ends()))),
        None if segment.pids.is_empty() => Some((removal, "if nothing will need it again".into())),
        None => None,
    };
    let way = match &segment.place {
        _ if segment.kind == Kind::Ray => Some((
            "ray stop".into(),
            "ends this node's Ray, which keeps dropped objects' pages until then".into(),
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
    for (socket, stats) in survey.tenants_of(segment) {
        let mut offer = |bytes, verb, effect: &str| {
            let command = format!("ebbtide {verb} --socket {}", quoted(socket));
            ways.extend((bytes > 0).then(|| Advice { bytes, command, effect: effect.into() }));
        };
        offer(stats.warm_bytes, "trim", "returns warm memory, and loses nothing");
        let named_bytes = if stats.names > 0 { stats.live_bytes } else { 0 };
        offer(named_bytes, "ls", "lists names to `ebbtide rm`; `ebbtide top` shows holders");
    }
    if ways.iter().map(|way| way.bytes).fold(0, u64::saturating_add) < bytes / 2 {
        let effect = format!("ends the store and its members; {keeper_pid} is its keeper");
        ways.extend(kill(&segment.pids).map(|command| Advice { bytes, command, effect }));
    }
    ways
}

/// `None` where that would end nothing, or the whole machine or container.
fn kill(pids: &[u32]) -> Option<String> {
    let pids: Vec<_> = pids.iter().copied().filter(|pid| *pid != std::process::id()).collect();
    (!pids.is_empty() && !pids.contains(&1)).then(|| format!("kill {}", joined(&pids, " ")))
}
