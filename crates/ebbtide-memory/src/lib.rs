//! How much memory a Linux process may still use.
//!
//! Linux kills a process that outgrows its memory cgroup rather than returning an error, so a
//! careful program has to look first.
//!
//! ```
//! let headroom = ebbtide_memory::Gauge::of_this_process().read();
//! assert!(headroom.free_bytes <= headroom.capacity_bytes);
//! ```

mod cgroup;
mod headroom;
mod mountinfo;
mod text;

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use cgroup::Cgroup;
pub use headroom::Headroom;
use text::{field, read_text};

/// What `ebbtide-census` is built from. It changes without notice.
#[doc(hidden)]
pub mod internal {
    pub use crate::cgroup::Cgroup;
    pub use crate::mountinfo::Mount;
    pub use crate::text::{field, read_text};
}

/// Reads the limits of the machine, of this process's cgroup and of every ancestor of it.
#[derive(Clone, Debug)]
pub struct Gauge {
    root: PathBuf,
    subject: Subject,
}

#[derive(Clone, Debug)]
enum Subject {
    /// `None` for this one.
    Process(Option<u32>),
    Cgroups(Vec<Cgroup>),
}

impl Gauge {
    /// Follows this process, also if it moves to another cgroup.
    pub fn of_this_process() -> Self {
        Self { root: "/".into(), subject: Subject::Process(None) }
    }

    /// For another process of this PID namespace.
    pub fn of_process(pid: u32) -> Self {
        Self { subject: Subject::Process(Some(pid)), ..Self::of_this_process() }
    }

    /// Stays with the cgroups that the process is in now, also once it has exited. What it has put
    /// in shared memory is still charged to them.
    #[doc(hidden)]
    pub fn fixed(self) -> Self {
        Self { subject: Subject::Cgroups(self.cgroups()), ..self }
    }

    fn cgroups(&self) -> Vec<Cgroup> {
        match &self.subject {
            // Looked up every time, because a process can be moved between cgroups.
            Subject::Process(pid) => Cgroup::of_process(&self.root, *pid),
            Subject::Cgroups(cgroups) => cgroups.clone(),
        }
    }

    /// The least room that any of those limits leaves now.
    pub fn read(&self) -> Headroom {
        self.limits().min_by_key(|limit| limit.free_bytes).unwrap_or(Headroom::UNKNOWN)
    }

    /// A number that is the same for all processes of one memory cgroup, whatever
    /// their namespaces. It is zero if the cgroup is out of sight.
    #[doc(hidden)]
    pub fn cgroup_id(&self) -> u64 {
        let own = self.cgroups().first().and_then(|cgroup| cgroup.directory.metadata().ok());
        own.map_or(0, |directory| directory.ino())
    }

    /// The smallest limit, however much of it is in use.
    pub fn capacity_bytes(&self) -> u64 {
        let capacities = self.limits().map(|limit| limit.capacity_bytes);
        capacities.min().unwrap_or(Headroom::UNKNOWN.capacity_bytes)
    }

    fn limits(&self) -> impl Iterator<Item = Headroom> {
        self.cgroups().into_iter().filter_map(|cgroup| cgroup.headroom()).chain(self.machine())
    }

    /// The machine's alone, whatever the cgroups allow.
    pub fn machine(&self) -> Option<Headroom> {
        let meminfo = read_text(&self.root.join("proc/meminfo"))?;
        let bytes = |key| Some(field(&meminfo, key)?.saturating_mul(1024));
        let mut available_bytes = bytes("MemAvailable:")?;
        let overcommit = read_text(&self.root.join("proc/sys/vm/overcommit_memory"));
        // Strict: the kernel refuses more than this, however much memory is free.
        if overcommit.is_some_and(|mode| mode.trim() == "2") {
            let uncommitted_bytes = bytes("CommitLimit:")?.saturating_sub(bytes("Committed_AS:")?);
            available_bytes = available_bytes.min(uncommitted_bytes);
        }
        Some(Headroom::less_margin(available_bytes, bytes("MemTotal:")?, false))
    }
}

#[cfg(test)]
mod tests;
