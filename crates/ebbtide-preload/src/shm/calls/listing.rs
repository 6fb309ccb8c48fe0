//! Reading and walking folders: a marker is listed as a regular file.

use core::ffi::c_int;

use rustix::fd::AsFd;
use rustix::fs::{self, Mode, OFlags};

use super::status::{INODE_MARK, describe_held};
use crate::shm::files::{self, Found};
use crate::shm::names::DRAFT_PREFIX;
use crate::shm::{job, region};
use crate::sys::arguments::{At, Fd, Listing, Out, Str};
use crate::sys::interpose::interpose;
use crate::sys::symbols;
use crate::sys::walks::{Corrector, Entries, Filter, Order, Visitor};

const FTW_F: c_int = 0;
const FTW_NS: c_int = 3;
const FTW_SL: c_int = 4;
const FTW_SLN: c_int = 6;
const FTW_CHDIR: c_int = 4;

type Entry = Out<libc::dirent64>;

interpose! {
    [readdir readdir64] (listing: Listing) -> Entry, |real| {
        loop {
            let entry = real(listing);
            if entry.name_if_link().is_none() || is_shown(listing.folder(), entry) {
                return entry;
            }
        }
    }
    [readdir_r readdir64_r] (listing: Listing, room: Entry, out: Out<Entry>) -> c_int, |real| {
        loop {
            let failure = real(listing, room, out);
            if failure != 0 || out.with(|entry| is_shown(listing.folder(), *entry)) != Some(false) {
                return failure;
            }
        }
    }

    // These read their folders with calls of the C library's own.
    [scandir scandir64] (path: Str, out: Entries, filter: Filter, order: Order) -> c_int, |real| {
        scanning((Fd::CWD, path), out, filter, order, &|filter, order| real(path, out, filter, order))
    }
    [scandirat scandirat64] (folder: Fd, path: Str, out: Entries, filter: Filter, order: Order) -> c_int, |real| {
        scanning((folder, path), out, filter, order, &|filter, order| real(folder, path, out, filter, order))
    }
    [nftw nftw64] (path: Str, visitor: Visitor, most_open: c_int, flags: c_int) -> c_int, |real| {
        real(path, walking(path, visitor, flags), most_open, flags)
    }
    [ftw ftw64] (path: Str, visitor: Visitor, most_open: c_int) -> c_int, |real| {
        real(path, walking(path, visitor, 0), most_open)
    }
}

/// Whether an entry is to be returned. A marker is, as a regular file.
#[inline(never)]
fn is_shown(folder: Fd, entry: Entry) -> bool {
    let job = job::current().filter(|_| region::may_have_folder_open());
    let Some((job, name)) = job.zip(entry.name_if_link()) else { return true };
    let Some(at) = At::new(folder, name.into()) else { return true };
    if name.to_bytes().starts_with(DRAFT_PREFIX.as_bytes()) {
        return false;
    }
    match files::find(job, at, false) {
        Found::Ours(held) => {
            if let Ok(file) = held.and_then(|held| fs::fstat(held.file)) {
                entry.make_regular(file.st_ino | INODE_MARK);
            }
            true
        }
        Found::Missing => false,
        Found::Other => true,
    }
}

fn scanning(
    (folder, path): (Fd, Str),
    out: Entries,
    filter: Filter,
    order: Order,
    call: &dyn Fn(Filter, Order) -> c_int,
) -> c_int {
    let open = |(_, at): (_, At)| {
        fs::openat(at.folder(), at.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()
    };
    let Some(folder) = region::inside(folder, path).and_then(open) else {
        return call(filter, order);
    };
    region::note_opening();
    let keep = |entry| {
        is_shown(folder.as_fd().into(), entry) && filter.is_none_or(|filter| filter(entry) != 0)
    };
    out.sift(call(None, None), keep, order)
}

fn walking(path: Str, visitor: Visitor, flags: c_int) -> Visitor {
    match region::inside(Fd::CWD, path) {
        Some(_) => visitor.corrected_by::<Markers>(flags & FTW_CHDIR != 0),
        None => visitor,
    }
}

struct Markers;

impl Corrector for Markers {
    fn correct(
        path: Str,
        kind: c_int,
        seen: Out<libc::stat>,
        truth: Out<libc::stat>,
    ) -> Option<c_int> {
        // musl counts the kinds from 1.
        let first = c_int::from(!symbols::is_glibc());
        let follow = match kind - first {
            FTW_SL => false,
            FTW_NS | FTW_SLN => true,
            FTW_F if seen.with(|seen| seen.st_nlink) == Some(0) => true,
            _ => return None,
        };
        let (job, at) = job::current().zip(At::new(Fd::CWD, path))?;
        let Found::Ours(Ok(held)) = files::find(job, at, follow) else { return None };
        (describe_held(job, &held, truth) == 0).then_some(FTW_F + first)
    }
}
