//! File systems that live in memory, in every mount namespace that can be seen.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use ebbtide_memory::internal::Mount;
use rustix::fs::{self, CWD};

use crate::reader::{Device, Reader};

/// A path in some process's mount namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Location {
    pub path: PathBuf,
    /// A process in that namespace, unless it is ours.
    pub seen_by: Option<u32>,
}

impl Location {
    /// The path by which this process reaches it.
    pub(crate) fn reachable(&self, proc: &Path) -> PathBuf {
        let Some(pid) = self.seen_by else { return self.path.clone() };
        proc.join(format!("{pid}/root")).join(self.path.strip_prefix("/").unwrap_or(&self.path))
    }
}

pub(crate) struct Mounts {
    pub proc: PathBuf,
    pub memfd_device: Option<Device>,
    /// Each tmpfs's mount points, ours first.
    pub points: BTreeMap<Device, Vec<Location>>,
    own_namespace: Option<PathBuf>,
}

impl Mounts {
    pub(crate) fn of(proc: &Path, pids: &[u32], memfd_device: Option<Device>) -> Self {
        let namespace = |name: &str| std::fs::read_link(proc.join(name).join("ns/mnt")).ok();
        let own_namespace = namespace("self");
        let mut namespaces: HashSet<_> = own_namespace.iter().cloned().collect();
        let others = pids.iter().filter(|pid| {
            namespace(&pid.to_string()).is_some_and(|namespace| namespaces.insert(namespace))
        });
        let (mut points, mut reader) = (BTreeMap::<_, Vec<_>>::new(), Reader::default());
        for seen_by in std::iter::once(None).chain(others.copied().map(Some)) {
            let name = seen_by.map_or_else(|| "self".into(), |pid| pid.to_string());
            let table = reader.read(CWD, proc.join(name).join("mountinfo")).unwrap_or_default();
            for (device, path) in Mount::all(table).filter_map(|mount| tmpfs(&mount)) {
                points.entry(device).or_default().push(Location { path, seen_by });
            }
        }
        Self { proc: proc.into(), memfd_device, points, own_namespace }
    }

    pub(crate) fn is_in_memory(&self, device: Device) -> bool {
        self.memfd_device == Some(device) || self.points.contains_key(&device)
    }

    /// Where `path`, as process `pid` names it, is.
    pub(crate) fn locate(&self, path: PathBuf, pid: u32) -> Location {
        let namespace = std::fs::read_link(self.proc.join(format!("{pid}/ns/mnt"))).ok();
        Location { path, seen_by: (namespace != self.own_namespace).then_some(pid) }
    }
}

/// The device and mount point, if it is a tmpfs.
fn tmpfs(mount: &Mount) -> Option<(Device, PathBuf)> {
    // A diskless machine's root is a tmpfs if it has a size, and otherwise a ramfs.
    let is_sized_root = mount.kind == b"rootfs" && mount.has_option("size");
    let is_tmpfs = is_sized_root || matches!(mount.kind, b"tmpfs" | b"devtmpfs");
    let (major, minor) = mount.device().filter(|_| is_tmpfs)?;
    Some((fs::makedev(major, minor), mount.point()))
}
