//! What becomes of the files that a job leaves.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{File, FileTimes};
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use ebbtide::Size;
use ebbtide_preload::shm::names::{DRAFT_PREFIX, FileId, JobId};
use ebbtide_preload::shm::remove_marker;
use ebbtide_preload::sys::locks;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags, RenameFlags, SeekFrom};
use rustix::process::{DumpableBehavior, Uid};
use rustix::thread::set_thread_res_uid;

use super::files::{Files, Held, path_to};
use super::{markers, sys};
use crate::output::say;
use crate::wording::{counted, shown};

/// A job's start does not wait for a crowded `/dev/shm`. The library removes the rest as it
/// meets them.
const MOST_ENTRIES_AT_START: usize = 50_000;
/// Each takes a descriptor while it is moved.
const MOVED_AT_ONCE: usize = 64;
/// For a process that has found a file just before it was moved to get as far as opening it.
const LATE_OPENERS: Duration = Duration::from_millis(20);

/// Removes the names of jobs whose holders were killed, and says so.
pub(super) fn remove_stale(root: &Path, top: BorrowedFd) {
    let mut stale = markers::under(root, MOST_ENTRIES_AT_START);
    stale.retain(|(id, path)| !locks::is_byte_locked(top, id.job.number) && remove(top, *id, path));
    stale.retain(|(_, path)| !is_draft(path));
    if !stale.is_empty() {
        let names = listed(stale.iter().map(|(_, path)| path.clone()).collect());
        say(format_args!(
            "removed the names of {names}: the data went with an earlier job that was killed."
        ));
    }
}

fn remove(top: BorrowedFd, id: FileId, path: &Path) -> bool {
    CString::new(path.as_os_str().as_bytes())
        .is_ok_and(|path| remove_marker(top, id, CWD, &path).is_ok())
}

fn is_draft(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(DRAFT_PREFIX.as_bytes()))
}

/// Removes the job's names: all, or only those of processes that died in making a file.
pub(super) fn remove_own(job: JobId, root: &Path, top: BorrowedFd, only_drafts: bool) {
    for (id, path) in markers::under(root, usize::MAX) {
        if id.job == job && (!only_drafts || is_draft(&path)) {
            remove(top, id, &path);
        }
    }
}

/// Such as `2 files (a, b), 3 MiB`.
pub(super) fn described(files: &Files) -> String {
    let bytes = Size(files.all().map(Held::backed_bytes).sum());
    format!("{}, {bytes}", listed(files.all().map(Held::path).collect()))
}

fn listed(mut paths: Vec<PathBuf>) -> String {
    paths.sort();
    let names: Vec<_> = paths.iter().take(3).map(shown).collect();
    let more = if paths.len() > names.len() { ", ..." } else { "" };
    format!("{} ({}{more})", counted(paths.len(), "file", "files"), names.join(", "))
}

/// Makes ordinary files of those that fit, smallest first.
///
/// Half of the room stays free, and a file in use stays where it is, unless `is_last_chance`.
pub(super) fn move_to_tmpfs(files: &Files, root: &Path, is_last_chance: bool) {
    let free_bytes =
        fs::statvfs(root).map_or(0, |room| room.f_bavail.saturating_mul(room.f_frsize));
    let mut room_bytes = if is_last_chance { free_bytes } else { free_bytes / 2 };
    let mut names = HashMap::<_, Vec<_>>::new();
    for (id, path) in markers::under(root, usize::MAX) {
        names.entry(id).or_default().push(path);
    }
    let mut fitting: Vec<_> = files.all().map(|held| (held.backed_bytes(), held)).collect();
    fitting.sort_by_key(|(bytes, _)| *bytes);
    fitting.retain(|(bytes, _)| {
        room_bytes.checked_sub(*bytes).map(|left| room_bytes = left).is_some()
    });
    for some in fitting.chunks(MOVED_AT_ONCE) {
        let start = |(_, held): &(u64, &Held)| {
            let paths = names.get(&held.id).filter(|paths| paths.len() == held.names())?;
            Move::start(held, paths, root, is_last_chance).ok()
        };
        let moves: Vec<_> = some.iter().filter_map(start).collect();
        std::thread::sleep(LATE_OPENERS);
        for mut moved in moves {
            moved.is_final = is_last_chance || sys::has_lease(moved.source.as_fd());
        }
    }
}

/// A file whose names now belong to a copy. Unless it is final, dropping it gives them back.
struct Move {
    source: File,
    /// Each name, and where its marker has been put.
    swapped: Vec<(PathBuf, PathBuf)>,
    is_final: bool,
}

impl Move {
    fn start(
        held: &Held,
        paths: &[PathBuf],
        root: &Path,
        is_last_chance: bool,
    ) -> io::Result<Self> {
        let source = File::open(path_to(&held.file))?;
        if !is_last_chance && !take_lease(&source) {
            return Err(io::ErrorKind::ResourceBusy.into());
        }
        let copy = File::from(fs::open(
            root,
            OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        )?);
        copy_with_holes(&source, &copy)?;
        let mut moved = Self { source, swapped: Vec::new(), is_final: false };
        for (index, path) in paths.iter().enumerate() {
            let aside = root.join(format!("{DRAFT_PREFIX}{:x}-{index}", held.id.token));
            fs::linkat(CWD, path_to(&copy), CWD, &aside, AtFlags::SYMLINK_FOLLOW)?;
            exchange(path, &aside).inspect_err(|_| _ = fs::unlink(&aside))?;
            let is_ours = markers::id_at(&aside) == Some(held.id);
            moved.swapped.push((path.clone(), aside));
            if !is_ours {
                return Err(io::ErrorKind::AlreadyExists.into());
            }
        }
        Ok(moved)
    }
}

impl Drop for Move {
    fn drop(&mut self) {
        for (path, aside) in &self.swapped {
            if !self.is_final {
                let _ = exchange(path, aside);
            }
            let _ = fs::unlink(aside);
        }
    }
}

/// Only a file's owner may lease it, and root in a container is no exception.
fn take_lease(file: &File) -> bool {
    let Ok(owner) = file.metadata().map(|status| Uid::from_raw(status.uid())) else { return false };
    let own = rustix::process::geteuid();
    if owner == own || set_thread_res_uid(None, owner, None).is_err() {
        return sys::take_lease(file.as_fd());
    }
    let has_lease = sys::take_lease(file.as_fd());
    let _ = set_thread_res_uid(None, own, None);
    // A change of user closes `/proc/PID`, through which the markers lead.
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
    has_lease
}

fn exchange(one: &Path, other: &Path) -> rustix::io::Result<()> {
    fs::renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE)
}

/// With its owner, mode and times.
fn copy_with_holes(source: &File, mut copy: &File) -> io::Result<()> {
    let status = source.metadata()?;
    let mut end = 0;
    loop {
        let start = match fs::seek(source, SeekFrom::Data(end)) {
            Err(rustix::io::Errno::NXIO) => break,
            start => start?,
        };
        end = fs::seek(source, SeekFrom::Hole(start))?;
        fs::seek(source, SeekFrom::Start(start)).and(fs::seek(copy, SeekFrom::Start(start)))?;
        io::copy(&mut source.take(end - start), &mut copy)?;
    }
    copy.set_len(status.len())?;
    copy.set_times(
        FileTimes::new().set_accessed(status.accessed()?).set_modified(status.modified()?),
    )?;
    std::os::unix::fs::fchown(copy, Some(status.uid()), Some(status.gid()))?;
    copy.set_permissions(status.permissions())
}
