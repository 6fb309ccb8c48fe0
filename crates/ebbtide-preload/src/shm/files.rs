//! Finding the file behind a name, and making one.

use core::ffi::CStr;

use rustix::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, MemfdFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::holder;
use super::job::Job;
use super::names::{DRAFT_PREFIX, FileId};
use super::wire::Request;
use crate::sys::arguments::At;
use crate::sys::locks;
use crate::sys::text::{PathText, Text};

/// As the kernel's own limit.
const MAX_LINKS: usize = 40;
/// What fits in a memory file's label, beside the id.
const MAX_LABELLED_NAME_BYTES: usize = 160;
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// `O_PATH` descriptors of a file and of its marker.
pub(super) struct Held {
    pub file: OwnedFd,
    pub marker: OwnedFd,
}

pub(super) enum Found {
    Ours(Result<Held>),
    Missing,
    /// Anything else, and any doubt.
    Other,
}

/// A path that leads to what `descriptor` has open.
pub(super) fn path_to(descriptor: impl AsFd) -> Text<40> {
    let number = descriptor.as_fd().as_raw_fd();
    Text::format(format_args!("/proc/thread-self/fd/{number}")).unwrap_or_default()
}

/// `None` unless `descriptor` is one of our memory files.
pub(super) fn identify(descriptor: BorrowedFd) -> Option<FileId> {
    // Files on disk have no seals, which is far quicker to learn.
    if fs::fcntl_get_seals(descriptor) == Err(Errno::INVAL) {
        return None;
    }
    let mut path = [0; 300];
    let len = fs::readlinkat_raw(CWD, path_to(descriptor).c_str(), &mut path).ok()?;
    Some(FileId::of_open_file(path.get(..len)?)?.0)
}

/// `ENOENT` once the file has no name.
pub(super) fn fetch(id: FileId) -> Result<Held> {
    let mut attached = holder::ask(id.job, 0, Request::Find(id.token), &[])?.attached;
    let (marker, file) = attached.pop().zip(attached.pop()).ok_or(Errno::MFILE)?;
    // A forged marker must not lead to an ordinary file.
    let is_genuine = identify(file.as_fd()) == Some(id) && fs::fstat(&file)?.st_nlink == 0;
    if is_genuine { Ok(Held { file, marker }) } else { Err(Errno::PROTO) }
}

/// What `at` names. With `follow`, also through the user's own symbolic links.
#[inline(never)]
pub(super) fn find(job: &Job, at: At, follow: bool) -> Found {
    match PathText::of(&[at.path().to_bytes()]) {
        Ok(mut path) => resolve(job, at.folder(), &mut path, follow),
        Err(_) => Found::Other,
    }
}

/// As [`find`], and leaves `path` at the last name that it looked at.
pub(super) fn resolve(job: &Job, folder: BorrowedFd, path: &mut PathText, follow: bool) -> Found {
    let mut buffer = [0; 1024];
    let mut released = None;
    for _ in 0..MAX_LINKS {
        let target = match fs::readlinkat_raw(folder, path.c_str(), &mut buffer) {
            Ok(len) if len < buffer.len() => &buffer[..len],
            Err(Errno::NOENT) => return Found::Missing,
            _ => return Found::Other,
        };
        let Some(id) = FileId::of_marker(target) else {
            if follow && may_follow(folder, path.c_str(), target) && step(path, target).is_ok() {
                continue;
            }
            return Found::Other;
        };
        match fetch(id) {
            // The name was removed or replaced meanwhile.
            Err(Errno::NOENT) if released.replace(id) != Some(id) => {}
            Err(Errno::CONNREFUSED) => match remove_if_stale(job, id, folder, path.c_str()) {
                Ok(()) => {}
                Err(error) => return Found::Ours(Err(error)),
            },
            outcome => return Found::Ours(outcome),
        }
    }
    Found::Other
}

/// The kernel may refuse to follow another user's link, so those are left to it. So are the links
/// of `/proc`, which do not lead where they say, and whose size is not their target's.
fn may_follow(folder: BorrowedFd, link: &CStr, target: &[u8]) -> bool {
    fs::statat(folder, link, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|link| {
        (link.st_uid == 0 || link.st_uid == rustix::process::geteuid().as_raw())
            && usize::try_from(link.st_size) == Ok(target.len())
    })
}

fn step(link: &mut PathText, target: &[u8]) -> Result<()> {
    link.truncate(if target.starts_with(b"/") { 0 } else { split(link.bytes()).0.len() });
    link.push(target)
}

/// The folder with its last slash, and the name.
pub(super) fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1))
}

/// A holder that does not answer may live in another network namespace. Its lock tells.
fn remove_if_stale(job: &Job, id: FileId, folder: BorrowedFd, marker: &CStr) -> Result<()> {
    let root = fs::open(job.path_of(&[])?.c_str(), OFlags::CLOEXEC, Mode::empty())?;
    let status = fs::statat(folder, marker, AtFlags::SYMLINK_NOFOLLOW);
    let device = fs::fstat(&root)?.st_dev;
    if status.is_ok_and(|status| status.st_dev != device)
        || locks::is_byte_locked(root.as_fd(), id.job.number)
    {
        return Err(Errno::REMOTE);
    }
    remove_marker(root.as_fd(), id, folder, marker).map_err(|_| Errno::STALE)
}

/// Removes `marker` if it is still that of `id`. Two who find it stale take turns, by a lock on
/// `root`, or the second could remove a file that the first has since made.
pub fn remove_marker(
    root: BorrowedFd,
    id: FileId,
    folder: BorrowedFd,
    marker: &CStr,
) -> Result<()> {
    locks::in_turn(root, || {
        let mut target = [0; 1024];
        match fs::readlinkat_raw(folder, marker, &mut target) {
            Ok(len) if FileId::of_marker(&target[..len]) == Some(id) => {
                fs::unlinkat(folder, marker, AtFlags::empty())
            }
            _ => Ok(()),
        }
    })
}

/// A file that is about to be opened.
pub(super) struct Reached {
    pub file: OwnedFd,
    pub is_new: bool,
    /// Its maker may open a new file whatever its mode, so that is set afterwards.
    pub mode_to_set: Option<Mode>,
}

/// Finds or makes the file that `open` should open. `None` leaves the call to the C library.
#[inline(never)]
pub(super) fn reach(job: &Job, at: At, flags: OFlags, mode: Mode) -> Option<Result<Reached>> {
    let mut path = PathText::of(&[at.path().to_bytes()]).ok()?;
    if flags.contains(OFlags::TMPFILE) && !flags.contains(OFlags::PATH) {
        let wanted = fs::Access::WRITE_OK | fs::Access::EXEC_OK;
        fs::accessat(at.folder(), at.path(), wanted, AtFlags::empty()).ok()?;
        let is_valid = flags.intersects(OFlags::WRONLY | OFlags::RDWR);
        path.push(b"/").ok().filter(|()| is_valid)?;
        return make(job, at.folder(), &path, mode).ok().map(|(_, reached)| Ok(reached));
    }
    let creates = flags.contains(OFlags::CREATE) && !flags.contains(OFlags::PATH);
    let is_exclusive = creates && flags.contains(OFlags::EXCL);
    let follow = !is_exclusive && !flags.contains(OFlags::NOFOLLOW);
    loop {
        match resolve(job, at.folder(), &mut path, follow) {
            Found::Other => return None,
            _ if creates && flags.contains(OFlags::DIRECTORY) => return None,
            Found::Ours(_) if is_exclusive => return Some(Err(Errno::EXIST)),
            Found::Ours(held) => {
                let reached =
                    |held: Held| Reached { file: held.file, is_new: false, mode_to_set: None };
                return Some(held.map(reached));
            }
            Found::Missing if !creates => return Some(Err(Errno::NOENT)),
            Found::Missing if split(path.bytes()).1.is_empty() => return None,
            Found::Missing => {}
        }
        let (id, reached) = make(job, at.folder(), &path, mode).ok()?;
        match publish(job, id, reached.file.as_fd(), at.folder(), path.c_str()) {
            Err(Errno::EXIST) => {}
            outcome => return outcome.ok().map(|()| Ok(reached)),
        }
    }
}

/// A memory file as one at `path` would be, still without a name. Fails outside `/dev/shm`.
#[inline(never)]
fn make(job: &Job, folder: BorrowedFd, path: &PathText, mode: Mode) -> Result<(FileId, Reached)> {
    let (parent, name) = split(path.bytes());
    let parent = fs::statat(folder, PathText::of(&[parent, b"."])?.c_str(), AtFlags::empty())?;
    let is_inside = match job.device {
        Some(device) => parent.st_dev == device,
        None => path.bytes().starts_with(job.path_of(&[])?.bytes()),
    };
    if !is_inside || FileType::from_raw_mode(parent.st_mode) != FileType::Directory {
        return Err(Errno::XDEV);
    }
    let mode = (mode & Mode::from_raw_mode(0o7777)).difference(umask()?);
    let id = FileId { job: job.id, token: u128::from_ne_bytes(random()?) };
    let mut label = Text::<250>::of(&[name.get(..MAX_LABELLED_NAME_BYTES).unwrap_or(name)])?;
    label.append(format_args!("/{id}"))?;
    let file = fs::memfd_create(label.c_str(), MemfdFlags::CLOEXEC)?;
    if parent.st_mode & libc::S_ISGID != 0 {
        fs::fchown(&file, None, Some(Gid::from_raw(parent.st_gid)))?;
    }
    let usable = mode | Mode::RUSR | Mode::WUSR;
    fs::fchmod(&file, usable)?;
    let file = fs::open(path_to(&file).c_str(), HANDLE, Mode::empty())?;
    Ok((id, Reached { file, is_new: true, mode_to_set: (usable != mode).then_some(mode) }))
}

/// Gives a file its first name. The holder has it before anyone can see that name.
#[inline(never)]
pub(super) fn publish(
    job: &Job,
    id: FileId,
    file: BorrowedFd,
    folder: BorrowedFd,
    path: &CStr,
) -> Result<()> {
    let token = Text::<40>::format(format_args!("{:x}", id.token))?;
    let draft = job.path_of(&[DRAFT_PREFIX.as_bytes(), token.bytes()])?;
    let target = Text::<640>::format(format_args!("{}/{id}", job.place))?;
    fs::symlink(target.c_str(), draft.c_str())?;
    fs::open(draft.c_str(), HANDLE | OFlags::NOFOLLOW, Mode::empty())
        .and_then(|marker| job.ask(Request::Hold, &[file, marker.as_fd()]).map(drop))
        .and_then(|()| fs::renameat_with(CWD, draft.c_str(), folder, path, RenameFlags::NOREPLACE))
        .inspect_err(|_| _ = fs::unlink(draft.c_str()))
}

/// Asking by `umask` would change it for a moment, for every thread.
fn umask() -> Result<Mode> {
    let status = fs::open(c"/proc/thread-self/status", OFlags::CLOEXEC, Mode::empty())?;
    let mut head = [0; 128];
    rustix::io::read(&status, &mut head)?;
    let mut lines = head.split(|byte| *byte == b'\n');
    let digits = lines.find_map(|line| line.strip_prefix(b"Umask:\t")).ok_or(Errno::NOSYS)?;
    Ok(Mode::from_raw_mode(digits.iter().fold(0, |mask, digit| mask << 3 | u32::from(digit & 7))))
}

pub(super) fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, flags))?;
    Ok(bytes)
}
