//! Finding the markers under a folder.
//!
//! With system calls of its own: in a nested job, the C library's would hide them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ebbtide_preload::shm::names::FileId;
use rustix::fs::{self, Dir, FileType, Mode, OFlags};

/// Those among the first `most_entries` that this user may list, on the file system of `root`.
pub(super) fn under(root: &Path, mut most_entries: usize) -> Vec<(FileId, PathBuf)> {
    let device = fs::stat(root).map(|top| top.st_dev);
    let (mut folders, mut markers) = (vec![root.to_owned()], Vec::new());
    while let Some(path) = folders.pop() {
        let link = if path == root { OFlags::empty() } else { OFlags::NOFOLLOW };
        let folder =
            fs::open(&path, OFlags::DIRECTORY | OFlags::CLOEXEC | link, Mode::empty()).ok();
        let folder = folder.filter(|folder| fs::fstat(folder).map(|own| own.st_dev) == device);
        let entries = folder.and_then(|folder| Dir::new(folder).ok()).into_iter().flatten();
        for entry in entries.map_while(Result::ok).take(most_entries) {
            most_entries -= 1;
            let name = OsStr::from_bytes(entry.file_name().to_bytes());
            match entry.file_type() {
                FileType::Directory if name != "." && name != ".." => folders.push(path.join(name)),
                FileType::Symlink => {
                    markers.extend(id_at(&path.join(name)).map(|id| (id, path.join(name))))
                }
                _ => {}
            }
        }
    }
    markers
}

pub(super) fn id_at(path: &Path) -> Option<FileId> {
    FileId::of_marker(fs::readlink(path, Vec::new()).ok()?.as_bytes())
}
