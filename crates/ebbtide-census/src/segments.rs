//! Telling what each file in memory is.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::files::{File, Files, Key};
use crate::keepers::Keepers;
use crate::processes::Process;
use crate::reader::Device;

const NOTABLE_BYTES: u64 = 1 << 20;

/// Whose a segment is, as far as its name tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// An ebbtide store.
    Store,
    /// Ray's object store.
    Ray,
    /// A shared tensor.
    Torch,
    /// `multiprocessing`'s shared memory, arenas and semaphores.
    Python,
    /// A System V segment.
    SystemV,
    /// Any other memory file.
    Memfd,
    /// A shared mapping of no file.
    Anonymous,
    /// A tmpfs file that has no name, but is still open or mapped.
    Deleted,
    /// Any other file in a tmpfs.
    Tmpfs,
    /// A file in `/dev/shm` that nobody has open or mapped.
    Orphan,
}

impl Kind {
    /// As `explain` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Store => "store",
            Self::Ray => "ray",
            Self::Torch => "torch",
            Self::Python => "python",
            Self::SystemV => "sysv",
            Self::Memfd => "memfd",
            Self::Anonymous => "anonymous",
            Self::Deleted => "deleted",
            Self::Tmpfs => "tmpfs",
            Self::Orphan => "orphan",
        }
    }
}

/// What keeps a segment in being, besides its holders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    /// Nothing: it goes with its last holder.
    Nowhere,
    /// A name, as this process reaches it.
    File(PathBuf),
    /// A mount. The segment is the part of it that no listed file accounts for.
    RestOf(PathBuf),
    /// A System V id in our own IPC namespace.
    SystemV(u64),
    /// A store's keeper.
    Keeper {
        /// Its process.
        pid: u32,
        /// The paths that it listens at.
        sockets: Vec<PathBuf>,
    },
}

/// A piece of shared memory.
#[derive(Debug)]
pub struct Segment {
    /// What `explain` calls it.
    pub name: OsString,
    /// Whose it is.
    pub kind: Kind,
    pub(crate) bytes: u64,
    /// Only the pages that are mapped could be counted.
    pub is_lower_bound: bool,
    /// The processes that have it open or mapped.
    pub pids: Vec<u32>,
    /// What else keeps it.
    pub place: Place,
}

pub(crate) fn identify(proc: &Path, mut files: Files<'_>, processes: &[Process]) -> Vec<Segment> {
    if files.files.values().any(|file| file.bytes() >= NOTABLE_BYTES && looks_orphaned(file)) {
        files.note_private_mappings();
    }
    files.measure_by_mapped_pages();
    crate::roomy::give_names(proc, &mut files);
    let mut segments = unlisted_rests(proc, &files);
    let euid = rustix::process::geteuid().as_raw();
    let may_be_held_unseen = |file: &File| {
        file.uid != Some(euid)
            && processes.iter().any(|p| p.is_closed() && p.closed_uid == file.uid)
    };
    for (key, file) in files.files.iter().filter(|(_, file)| file.bytes() > 0) {
        let mut segment = describe(proc, key, file, files.mounts.memfd_device);
        if segment.kind == Kind::Orphan && may_be_held_unseen(file) {
            segment.kind = Kind::Tmpfs;
        }
        segments.push(segment);
    }
    let mut segments = join_stores(segments, Keepers::new(proc, &files.sockets));
    segments.sort_by_key(|segment| std::cmp::Reverse(segment.bytes));
    segments
}

fn describe(proc: &Path, key: &Key, file: &File, memfd_device: Option<Device>) -> Segment {
    let path = &file.location.path;
    let (name, kind, place) = match key {
        Key::SystemV { namespace, id } => {
            let place = if namespace.is_none() { Place::SystemV(*id) } else { Place::Nowhere };
            (format!("shmid {id}").into(), Kind::SystemV, place)
        }
        Key::Inode(device, _) if Some(*device) == memfd_device && !file.stands_for_tmpfs => {
            let path = path.as_os_str().as_bytes();
            let name = std::ffi::OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path));
            match path.strip_prefix(b"/memfd:") {
                Some(label) => (name.into(), maker(label).unwrap_or(Kind::Memfd), Place::Nowhere),
                None => ("shared mapping".into(), Kind::Anonymous, Place::Nowhere),
            }
        }
        Key::Inode(..) => {
            let maker = maker(path.file_name().unwrap_or_default().as_bytes());
            let maker = maker.filter(|kind| *kind != Kind::Store);
            if file.is_deleted {
                (path.into(), maker.unwrap_or(Kind::Deleted), Place::Nowhere)
            } else {
                let kind =
                    if looks_orphaned(file) { Kind::Orphan } else { maker.unwrap_or(Kind::Tmpfs) };
                let reachable = file.location.reachable(proc);
                (reachable.clone().into(), kind, Place::File(reachable))
            }
        }
    };
    let (is_lower_bound, pids) = (file.backed_bytes.is_none(), file.pids.iter().copied().collect());
    Segment { name, kind, bytes: file.bytes(), is_lower_bound, pids, place }
}

/// Elsewhere, and under other names, a file that nobody has open is nothing unusual.
fn looks_orphaned(file: &File) -> bool {
    let path = &file.location.path;
    let is_for_sharing = path.starts_with("/dev/shm") || path.starts_with("/run/shm");
    let has_maker = path.file_name().and_then(|name| maker(name.as_bytes())).is_some();
    file.pids.is_empty() && (is_for_sharing || has_maker)
}

/// Who gives files such a name.
fn maker(name: &[u8]) -> Option<Kind> {
    const PREFIXES: [(&[u8], Kind); 8] = [
        (b"ebbtide-arena", Kind::Store),
        (b"ebbtide-table", Kind::Store),
        (b"plasma", Kind::Ray),
        (b"torch_", Kind::Torch),
        (b"psm_", Kind::Python),
        (b"pym-", Kind::Python),
        (b"sem.mp-", Kind::Python),
        (b"sem.loky-", Kind::Python),
    ];
    PREFIXES.iter().find(|(prefix, _)| name.starts_with(prefix)).map(|(_, kind)| *kind)
}

/// A mount knows how full it is, even of files that we can neither list nor reach.
fn unlisted_rests(proc: &Path, files: &Files<'_>) -> Vec<Segment> {
    let rests = files.usage.iter().filter_map(|(device, point, used_bytes)| {
        let listed = files.files.range(Key::Inode(*device, 0)..=Key::Inode(*device, u64::MAX));
        let bytes = listed.fold(*used_bytes, |rest, (_, file)| rest.saturating_sub(file.bytes()));
        let path = point.reachable(proc);
        (bytes > 0).then(|| Segment {
            name: path.clone().into(),
            kind: Kind::Tmpfs,
            bytes,
            is_lower_bound: false,
            pids: Vec::new(),
            place: Place::RestOf(path),
        })
    });
    rests.collect()
}

/// Makes one segment of all the files of each keeper.
fn join_stores(segments: Vec<Segment>, mut keepers: Keepers<'_>) -> Vec<Segment> {
    let (parts, mut segments): (Vec<_>, Vec<_>) =
        segments.into_iter().partition(|segment| segment.kind == Kind::Store);
    let mut stores = BTreeMap::<u32, Segment>::new();
    for mut part in parts {
        let mut holders = part.pids.iter().map(|&pid| (pid, keepers.sockets_of(pid)));
        let Some((pid, sockets)) = holders.find(|(_, sockets)| !sockets.is_empty()) else {
            segments.push(part);
            continue;
        };
        if let Some(store) = stores.get_mut(&pid) {
            store.bytes += part.bytes;
            store.pids.append(&mut part.pids);
            store.pids.sort_unstable();
            store.pids.dedup();
        } else {
            let names: Vec<_> = sockets.iter().map(|socket| socket.as_os_str()).collect();
            let name = names.join(", ".as_ref());
            stores.insert(pid, Segment { name, place: Place::Keeper { pid, sockets }, ..part });
        }
    }
    segments.extend(stores.into_values());
    segments
}
