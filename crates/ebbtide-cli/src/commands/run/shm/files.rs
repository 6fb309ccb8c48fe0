//! The files that a holder keeps. All that has to survive it is in its table of descriptors.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io::ErrorKind::NotFound;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ebbtide_preload::shm::names::FileId;
use rustix::fs::{self, inotify};
use rustix::io::{DupFlags, Errno, Result};

use super::folder::Folder;

/// A path may be on its way through a descriptor's number as that is closed. So numbers are
/// given out in a circle, of at least this many, and not lowest first.
const CIRCLE: RawFd = 1 << 16;

/// On such a path `O_CREAT` would make an empty file in place of a missing link. One that leads to
/// a closed descriptor makes it fail.
const LINK_LINGERS: Duration = Duration::from_millis(500);

pub(super) struct Held {
    pub id: FileId,
    pub file: OwnedFd,
    pub marker: OwnedFd,
    watch: Option<i32>,
}

impl Held {
    pub(super) fn names(&self) -> usize {
        fs::fstat(&self.marker).map_or(1, |marker| marker.st_nlink.try_into().unwrap_or(usize::MAX))
    }

    pub(super) fn backed_bytes(&self) -> u64 {
        fs::fstat(&self.file).map_or(0, |file| file.st_blocks.unsigned_abs() * 512)
    }

    pub(super) fn hole_bytes(&self) -> u64 {
        let length = fs::fstat(&self.file).map_or(0, |file| file.st_size.unsigned_abs());
        length.saturating_sub(self.backed_bytes())
    }

    /// Its first name, through any renames, and also after that has been removed.
    pub(super) fn path(&self) -> PathBuf {
        let path = shown_path(self.marker.as_fd()).into_os_string().into_vec();
        OsString::from_vec(path.strip_suffix(b" (deleted)").unwrap_or(&path).into()).into()
    }
}

pub(super) fn path_to(descriptor: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_fd().as_raw_fd()).into()
}

fn shown_path(descriptor: BorrowedFd) -> PathBuf {
    OsString::from_vec(
        fs::readlink(path_to(descriptor), Vec::new()).unwrap_or_default().into_bytes(),
    )
    .into()
}

/// A memory file's id, and the name that it was made by.
pub(super) fn label_of(file: BorrowedFd) -> Option<(FileId, OsString)> {
    let path = shown_path(file);
    FileId::of_open_file(path.as_os_str().as_bytes())
        .map(|(id, name)| (id, OsString::from_vec(name.into())))
}

fn id_of_marker(marker: BorrowedFd) -> Option<FileId> {
    FileId::of_marker(fs::readlinkat(marker, "", Vec::new()).ok()?.as_bytes())
}

pub(super) struct Files<'a> {
    folder: &'a Folder,
    held: HashMap<u128, Held>,
    /// Tells when a marker loses a name. Those that it has no room for are looked at in turns.
    pub changes: Option<OwnedFd>,
    watches: HashMap<i32, u128>,
    /// The tokens whose links linger, by the number that they lead to.
    released: HashMap<RawFd, (u128, Instant)>,
    /// The numbers below it are for connections.
    pub first_number: RawFd,
    next_number: RawFd,
}

impl<'a> Files<'a> {
    /// Keeps those of `descriptors` that a twin held, and closes the rest.
    pub(super) fn inherit(folder: &'a Folder, descriptors: Vec<OwnedFd>, limit: u64) -> Self {
        let first_number = RawFd::try_from(limit / 4).unwrap_or(RawFd::MAX).min(512);
        let (mut files, mut markers) = (HashMap::new(), HashMap::new());
        let mut next_number = first_number;
        for descriptor in descriptors.into_iter().filter(|fd| fd.as_raw_fd() >= first_number) {
            next_number = next_number.max(descriptor.as_raw_fd() + 1);
            if let Some((id, _)) = label_of(descriptor.as_fd()) {
                files.insert(id, descriptor);
            } else if let Some(id) = id_of_marker(descriptor.as_fd()) {
                markers.insert(id, descriptor);
            }
        }
        let changes =
            inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK).ok();
        let (held, watches, released) = Default::default();
        let mut this = Self { folder, held, changes, watches, released, first_number, next_number };
        for (id, file) in files {
            if let Some(marker) = markers.remove(&id) {
                this.insert(id, file, marker);
            }
        }
        folder
            .tokens()
            .filter(|token| this.get(*token).is_none())
            .for_each(|token| folder.remove(token));
        this
    }

    pub(super) fn get(&self, token: u128) -> Option<&Held> {
        self.held.get(&token)
    }

    pub(super) fn all(&self) -> impl ExactSizeIterator<Item = &Held> {
        self.held.values()
    }

    pub(super) fn hold(&mut self, file: BorrowedFd, marker: BorrowedFd) -> Result<FileId> {
        let id = label_of(file).map(|(id, _)| id);
        let id = id.filter(|id| Some(*id) == id_of_marker(marker)).ok_or(Errno::INVAL)?;
        // The request is repeated if a twin died with it, perhaps half way.
        self.release(id.token);
        // The marker, which nobody can open, keeps the file's number until no old link leads there.
        let (mut numbered, marker) = (self.number(marker)?, self.number(marker)?);
        self.remove_link_to(numbered.as_raw_fd());
        rustix::io::dup3(file, &mut numbered, DupFlags::CLOEXEC)?;
        let file = numbered;
        // If the whole folder has been removed, programs that have the library can do without.
        if self.folder.add(id.token, file.as_raw_fd()).is_err_and(|e| e.kind() != NotFound) {
            return Err(Errno::IO);
        }
        self.insert(id, file, marker);
        Ok(id)
    }

    fn number(&mut self, descriptor: BorrowedFd) -> Result<OwnedFd> {
        let circle = RawFd::try_from(4 * self.held.len()).unwrap_or(RawFd::MAX).max(CIRCLE);
        let from = if self.next_number < circle { self.next_number } else { self.first_number };
        let copy = rustix::io::fcntl_dupfd_cloexec(descriptor, from)
            .or_else(|_| rustix::io::fcntl_dupfd_cloexec(descriptor, self.first_number))?;
        self.next_number = copy.as_raw_fd() + 1;
        Ok(copy)
    }

    fn insert(&mut self, id: FileId, file: OwnedFd, marker: OwnedFd) {
        let add = |changes| {
            inotify::add_watch(changes, path_to(&marker), inotify::WatchFlags::ATTRIB).ok()
        };
        let watch = self.changes.as_ref().and_then(add);
        self.watches.extend(watch.map(|watch| (watch, id.token)));
        self.held.insert(id.token, Held { id, file, marker, watch });
    }

    fn release(&mut self, token: u128) -> Option<Held> {
        let held = self.held.remove(&token)?;
        self.released.insert(held.file.as_raw_fd(), (token, Instant::now()));
        if let Some((changes, watch)) = self.changes.as_ref().zip(held.watch) {
            self.watches.remove(&watch);
            let _ = inotify::remove_watch(changes, watch);
        }
        Some(held)
    }

    /// Gives up the files that have lost their last name. Without `look_at_all`, only those that
    /// the kernel has reported.
    pub(super) fn release_nameless(&mut self, mut look_at_all: bool) -> Vec<Held> {
        let mut suspects = Vec::new();
        if let Some(changes) = &self.changes {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(changes, &mut buffer);
            while let Ok(event) = events.next() {
                look_at_all |= event.events().contains(inotify::ReadFlags::QUEUE_OVERFLOW);
                suspects.extend(self.watches.get(&event.wd()));
            }
        }
        if look_at_all {
            suspects.extend(self.held.keys());
        }
        suspects.retain(|token| self.held.get(token).is_some_and(|held| held.names() == 0));
        suspects.into_iter().filter_map(|token| self.release(token)).collect()
    }

    /// Removes the links of files that were released a while ago.
    pub(super) fn tidy(&mut self) {
        let old = self.released.iter().filter(|(_, (_, at))| at.elapsed() > LINK_LINGERS);
        for number in old.map(|(number, _)| *number).collect::<Vec<_>>() {
            self.remove_link_to(number);
        }
    }

    fn remove_link_to(&mut self, number: RawFd) {
        if let Some((token, _)) = self.released.remove(&number)
            && !self.held.contains_key(&token)
        {
            self.folder.remove(token);
        }
    }

    pub(super) fn has_unwatched(&self) -> bool {
        self.watches.len() < self.held.len()
    }
}
