//! Listing the files of each tmpfs.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ebbtide_preload::shm::names::FileId;
use rustix::fs::{self, AtFlags, CWD, Dir, FileType, Mode, OFlags};

use crate::files::Files;
use crate::mounts::{Location, Mounts};
use crate::reader::{self, Device};

/// What lies beyond these bounds still counts, as the unlisted rest of its mount.
const MAX_ENTRIES: usize = 100_000;
const MAX_DEPTH: usize = 64;

/// Why a scan may have missed an owner.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Unseen {
    /// This process is in a PID namespace, or `/proc` hides other users.
    pub outside_processes: bool,
    /// How many could not be listed.
    pub unreadable_directories: usize,
    /// There were more tmpfs files than a scan lists.
    pub too_many_files: bool,
}

pub(crate) fn list_files(files: &mut Files<'_>, unseen: &mut Unseen) {
    let Mounts { proc, points, .. } = files.mounts;
    let mut walk = Walk { files, unseen, visited: HashSet::new(), entries_left: MAX_ENTRIES };
    // Loaders' leftovers are in /dev/shm, so a crowded /tmp must not use up the allowance.
    let mut mounts: Vec<_> = points.iter().collect();
    mounts.sort_by_key(|(_, points)| !points.iter().any(|point| point.path.ends_with("shm")));
    for (&device, points) in mounts {
        let mut usage = None;
        for point in points {
            let path = point.reachable(proc);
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
            let matters = matches!(
                entry.file_type(),
                FileType::RegularFile | FileType::Directory | FileType::Symlink
            );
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
            } else if status.kind == FileType::Symlink {
                let target = fs::readlinkat(parent, name, Vec::new()).unwrap_or_default();
                self.files.markers.extend(FileId::of_marker(target.as_bytes()).zip(Some(location)));
            } else if self.visited.insert((device, status.inode)) {
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let child = fs::openat(parent, name, flags, Mode::empty()).ok();
                self.enter(child, device, &location, depth + 1);
            }
        }
    }
}
