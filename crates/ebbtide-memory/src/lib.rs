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
    /// `None` for this process.
    pid: Option<u32>,
}

impl Gauge {
    /// Follows this process, also if it moves to another cgroup.
    pub fn of_this_process() -> Self {
        Self { root: "/".into(), pid: None }
    }

    /// For another process of this PID namespace.
    pub fn of_process(pid: u32) -> Self {
        Self { pid: Some(pid), ..Self::of_this_process() }
    }

    /// The least room that any of those limits leaves now.
    pub fn read(&self) -> Headroom {
        self.read_with_cgroup().0
    }

    /// Also gives a number that is the same for all processes of one memory cgroup, whatever
    /// their namespaces. It is zero if the cgroup is out of sight.
    #[doc(hidden)]
    pub fn read_with_cgroup(&self) -> (Headroom, u64) {
        use std::os::unix::fs::MetadataExt;
        let cgroups = Cgroup::of_process(&self.root, self.pid);
        let own = cgroups.first().and_then(|cgroup| cgroup.directory.metadata().ok());
        let limits = cgroups.iter().filter_map(Cgroup::headroom).chain(self.machine());
        let nearest = limits.min_by_key(|limit| limit.free_bytes).unwrap_or(Headroom::UNKNOWN);
        (nearest, own.map_or(0, |directory| directory.ino()))
    }

    /// The smallest limit, however much of it is in use.
    pub fn capacity_bytes(&self) -> u64 {
        let capacities = self.limits().map(|limit| limit.capacity_bytes);
        capacities.min().unwrap_or(Headroom::UNKNOWN.capacity_bytes)
    }

    fn limits(&self) -> impl Iterator<Item = Headroom> {
        // Looked up every time, because a process can be moved between cgroups.
        let cgroups = Cgroup::of_process(&self.root, self.pid);
        cgroups.into_iter().filter_map(|cgroup| cgroup.headroom()).chain(self.machine())
    }

    /// The machine's alone, whatever the cgroups allow.
    pub fn machine(&self) -> Option<Headroom> {
        let meminfo = read_text(&self.root.join("proc/meminfo"))?;
        let bytes = |key| Some(field(&meminfo, key)?.saturating_mul(1024));
        Some(Headroom::less_margin(bytes("MemAvailable:")?, bytes("MemTotal:")?, false))
    }
}

#[cfg(test)]
mod tests;
