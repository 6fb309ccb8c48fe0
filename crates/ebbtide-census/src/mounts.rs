//! File systems that live in memory, in every mount namespace that can be seen.

use std::collections::{BTreeMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags};

use crate::Unseen;
use crate::files::Files;
use crate::reader::{self, Device, Reader, lines};

/// What lies beyond these bounds still counts, as the unlisted rest of its mount.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 64;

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
    proc: PathBuf,
    pub memfd_device: Option<Device>,
    /// Each tmpfs's mount points, ours first.
    points: BTreeMap<Device, Vec<Location>>,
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
            for (device, path) in lines(table).filter_map(tmpfs_mount) {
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

    pub(crate) fn list_files(&self, files: &mut Files<'_>, unseen: &mut Unseen) {
        let mut walk = Walk { files, unseen, visited: HashSet::new(), entries_left: MAX_ENTRIES };
        // Loaders' leftovers are in /dev/shm, so a crowded /tmp must not use up the allowance.
        let mut mounts: Vec<_> = self.points.iter().collect();
        mounts.sort_by_key(|(_, points)| !points.iter().any(|point| point.path.ends_with("shm")));
        for (&device, points) in mounts {
            let mut usage = None;
            for point in points {
                let path = point.reachable(&self.proc);
                // Another mount may cover this one.
                let top = reader::status(CWD, &path, AtFlags::empty());
                let Some(top) = top.ok().filter(|top| top.device == device) else { continue };
                if top.kind == FileType::RegularFile {
                    walk.files.note_listed(top, point.clone());
                } else if walk.visited.insert((device, top.inode)) {
                    usage = usage.or_else(|| Some((point, used_bytes(&path)?)));
                    walk.enter(reader::open_directory(CWD, &path).ok(), device, point, 0);
                }
            }
            if let Some((point, used_bytes)) = usage {
                walk.files.note_mount(device, point.clone(), used_bytes);
            }
        }
    }
}

fn used_bytes(path: &Path) -> Option<u64> {
    let usage = fs::statvfs(path).ok()?;
    Some(usage.f_blocks.saturating_sub(usage.f_bfree).saturating_mul(usage.f_frsize))
}

struct Walk<'a, 'b> {
    files: &'a mut Files<'b>,
    unseen: &'a mut Unseen,
    visited: HashSet<(Device, u64)>,
    entries_left: usize,
}

impl Walk<'_, '_> {
    fn enter(&mut self, directory: Option<OwnedFd>, device: Device, at: &Location, depth: usize) {
        let Some(mut directory) = directory.and_then(|directory| Dir::new(directory).ok()) else {
            self.unseen.unreadable_directories += 1;
            return;
        };
        while let (Some(Ok(entry)), Ok(parent)) = (directory.read(), directory.fd()) {
            let name = entry.file_name();
            let matters = matches!(entry.file_type(), FileType::RegularFile | FileType::Directory);
            if !matters || matches!(name.to_bytes(), b"." | b"..") {
                continue;
            }
            if self.entries_left == 0 || depth == MAX_DEPTH {
                self.unseen.too_many_files = true;
                return;
            }
            self.entries_left -= 1;
            let status = reader::status(parent, name, AtFlags::SYMLINK_NOFOLLOW);
            let Some(status) = status.ok().filter(|status| status.device == device) else {
                continue;
            };
            let path = at.path.join(OsStr::from_bytes(name.to_bytes()));
            let location = Location { path, seen_by: at.seen_by };
            if status.kind == FileType::RegularFile {
                self.files.note_listed(status, location);
            } else if self.visited.insert((device, status.inode)) {
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let child = fs::openat(parent, name, flags, Mode::empty()).ok();
                self.enter(child, device, &location, depth + 1);
            }
        }
    }
}

/// The device and mount point, if this line of `mountinfo` is a tmpfs.
fn tmpfs_mount(line: &[u8]) -> Option<(Device, PathBuf)> {
    let mut words = line.split(|byte| *byte == b' ');
    let (device, point) = (words.nth(2)?, words.nth(1)?);
    let mut words = words.skip_while(|word| *word != b"-");
    let (kind, options) = (words.nth(1)?, words.nth(1)?);
    // A diskless machine's root is a tmpfs if it has a size, and otherwise a ramfs.
    let is_sized_root = kind == b"rootfs" && memchr::memmem::find(options, b"size=").is_some();
    let (major, minor) = str::from_utf8(device).ok()?.split_once(':')?;
    let device = fs::makedev(major.parse().ok()?, minor.parse().ok()?);
    (is_sized_root || matches!(kind, b"tmpfs" | b"devtmpfs")).then(|| (device, unescape(point)))
}

/// The kernel writes awkward bytes as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&byte, rest)) = text.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\');
        let escaped =
            digits.and_then(|text| u8::from_str_radix(str::from_utf8(text).ok()?, 8).ok());
        path.push(escaped.unwrap_or(byte));
        text = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}
