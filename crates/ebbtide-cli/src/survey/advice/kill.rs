//! The command that would end some processes, as they are now and not as a census found them.

use std::path::Path;

use ebbtide_memory::internal::read_text;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, test_kill_process};

use crate::wording::joined;

/// Those of `pids` that are still running.
pub(super) fn living(pids: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let is_dead =
        |status: String| status.contains("\nState:\tZ") && status.contains("\nThreads:\t1\n");
    let mut pids: Vec<_> =
        pids.into_iter().filter(|pid| !status(*pid).is_none_or(is_dead)).collect();
    pids.sort_unstable();
    pids.dedup();
    pids
}

/// The commands, of which there are none for no `pids`. `None` where they would end the whole
/// machine or container.
pub(super) fn commands(pids: &[u32]) -> Option<Vec<String>> {
    let (deaf, others): (Vec<u32>, Vec<u32>) = pids.iter().partition(|pid| is_deaf(**pid));
    let command = |(kill, pids): (&str, Vec<u32>)| {
        let sudo = if pids.iter().any(|pid| is_foreign(*pid)) { "sudo " } else { "" };
        (!pids.is_empty()).then(|| format!("{sudo}{kill} {}", joined(&pids, " ")))
    };
    let commands = [("kill", others), ("kill -KILL", deaf)].into_iter().filter_map(command);
    (!pids.contains(&1)).then(|| commands.collect())
}

fn status(pid: u32) -> Option<String> {
    read_text(Path::new(&format!("/proc/{pid}/status")))
}

/// Whether SIGTERM would do nothing, because it is stopped or ignores that.
fn is_deaf(pid: u32) -> bool {
    let status = status(pid).unwrap_or_default();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:\t"));
    let ignored = ignored.and_then(|mask| u64::from_str_radix(mask, 16).ok()).unwrap_or(0);
    ignored >> (Signal::TERM.as_raw() - 1) & 1 == 1 || status.contains("\nState:\tT")
}

fn is_foreign(pid: u32) -> bool {
    let pid = i32::try_from(pid).ok().and_then(Pid::from_raw);
    pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::PERM))
}
