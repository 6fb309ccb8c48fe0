//! Where a Linux machine's memory is, with each byte counted once.
//!
//! The kernel's totals say how much memory of each kind there is. A scan of processes and of
//! tmpfs mounts says whose it is. What the totals have and the scan lacks is unattributed.
//!
//! ```
//! let census = ebbtide_census::Census::take()?;
//! let bytes: u64 = census.machine.entries().map(|(_, bytes)| bytes).sum();
//! assert_eq!(bytes, census.machine.total_bytes);
//! # Ok::<(), std::io::Error>(())
//! ```
//!
//! This crate is a part of the `ebbtide` command, and changes without notice.

mod account;
mod files;
mod keepers;
mod listing;
mod mappings;
mod mounts;
mod processes;
mod reader;
mod roomy;
mod segments;
#[cfg(test)]
mod tests;
mod totals;

use std::io;
use std::path::{Path, PathBuf};

pub use account::{Account, Category, Item, Line};
use files::Files;
pub use keepers::listening_stores;
pub use listing::Unseen;
use mounts::Mounts;
pub use processes::Process;
use reader::Device;
pub use segments::{Kind, Place, Segment};
use totals::EnclosingCgroup;
pub use totals::{Swap, Totals};

/// One scan of a machine.
#[derive(Debug)]
pub struct Census {
    /// All of its memory.
    pub machine: Account,
    /// The cgroup whose limit binds this process, or else its own. `None` in the root cgroup.
    pub cgroup: Option<CgroupAccount>,
    /// By id. Kernel threads and zombies are left out.
    pub processes: Vec<Process>,
    /// Largest first.
    pub segments: Vec<Segment>,
    /// `MemAvailable`.
    pub available_bytes: u64,
    /// The figures at the top of the cgroup mount, where programs in a container look.
    pub outermost_cgroup: Option<Totals>,
    /// What the scan could not look at.
    pub unseen: Unseen,
}

/// The part of the memory that one cgroup pays for.
#[derive(Debug)]
pub struct CgroupAccount {
    /// Where the cgroup is mounted.
    pub directory: PathBuf,
    /// `None` if it has no limit.
    pub limit_bytes: Option<u64>,
    /// Its total is the limit, or else what is in use.
    pub account: Account,
}

impl Census {
    /// Fails only without `/proc/meminfo`.
    pub fn take() -> io::Result<Self> {
        Self::take_in(Path::new("/"), reader::memfd_device())
    }

    fn take_in(root: &Path, memfd_device: Option<Device>) -> io::Result<Self> {
        let proc = root.join("proc");
        let pids = processes::list(&proc)?;
        let mounts = Mounts::of(&proc, &pids, memfd_device);
        let mut files = Files::new(&proc, &mounts);
        let processes = processes::scan(&proc, &pids, &mut files);
        let mut unseen = Unseen {
            outside_processes: !processes::includes_the_kernel(&proc),
            ..Unseen::default()
        };
        listing::list_files(&mut files, &mut unseen);
        let segments = segments::identify(&proc, files, &processes);

        let (totals, available_bytes) = Totals::of_machine(&proc)?;
        let machine = Account::of_machine(totals, &processes, &segments);
        let cgroup = EnclosingCgroup::find(root).map(|cgroup| CgroupAccount {
            account: Account::of_cgroup(&cgroup, &machine, &processes, &segments),
            directory: cgroup.directory,
            limit_bytes: cgroup.limit_bytes,
        });
        let outermost_cgroup = Totals::of_outermost_cgroup(root);
        Ok(Self { machine, cgroup, processes, segments, available_bytes, outermost_cgroup, unseen })
    }

    /// The process with this id, if the scan saw it.
    pub fn process(&self, pid: u32) -> Option<&Process> {
        self.processes.get(self.processes.binary_search_by_key(&pid, |process| process.pid).ok()?)
    }
}
