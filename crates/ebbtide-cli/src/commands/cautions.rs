//! Settings that are allowed, but will not do what their author hopes.

use std::path::Path;

use ebbtide::Size;

use crate::output::say;
use crate::wording::echoed;

/// The types of tmpfs and ramfs.
const IN_MEMORY: [u32; 2] = [0x0102_1994, 0x8584_58f6];

/// Warnings about a store's limit and its spill directory.
pub(super) fn about(limit: Option<Size>, spill_directory: Option<&Path>) -> Vec<String> {
    // Not the cgroup's limit, since each writer's own cgroup pays.
    let machine = rustix::system::sysinfo();
    let memory = Size(machine.totalram.saturating_mul(machine.mem_unit.into()));
    let above = limit.filter(|limit| *limit > memory).map(|limit| {
        format!("the limit ({limit}) is above this machine's memory ({memory}), which will run out first")
    });
    let in_memory = spill_directory.filter(|path| is_in_memory(path)).map(|path| {
        format!(
            "{} is on a tmpfs, so spilling there frees no memory. Name a directory on a disk.",
            echoed(path)
        )
    });
    above.into_iter().chain(in_memory).collect()
}

pub(super) fn print(cautions: &[String]) {
    cautions.iter().for_each(|caution| say(format_args!("warning: {caution}")));
}

/// The directory need not exist yet.
fn is_in_memory(directory: &Path) -> bool {
    let directory = std::path::absolute(directory).unwrap_or_default();
    let system = directory.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    system.is_some_and(|system| {
        u32::try_from(system.f_type).is_ok_and(|kind| IN_MEMORY.contains(&kind))
    })
}
