//! The callbacks and lists of `nftw` and `scandir`, behind safe types.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_int, c_void};
use core::marker::PhantomData;
use core::mem::{size_of, transmute, zeroed};
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::arguments::{Out, Str};

type Entry = Out<libc::dirent64>;

/// `struct FTW`.
#[repr(C)]
pub struct Position {
    name_offset: c_int,
    depth: c_int,
}

type Callback = extern "C" fn(Str, Out<libc::stat>, c_int, Out<Position>) -> c_int;

/// The callback of `nftw`, or that of `ftw`, which ignores its last argument.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Visitor(Option<Callback>);

/// Looks at a name before the program's own visitor does.
pub(crate) trait Corrector {
    /// Gives another kind if it has filled `truth` in place of `seen`.
    fn correct(
        path: Str,
        kind: c_int,
        seen: Out<libc::stat>,
        truth: Out<libc::stat>,
    ) -> Option<c_int>;
}

/// A visitor takes no argument of ours, so each gets a relay of its own, for good. A slot has its
/// address, shifted to make room for whether the walk changes folder.
static VISITORS: [AtomicUsize; 8] = [const { AtomicUsize::new(0) }; 8];

impl Visitor {
    /// Gives itself if the process has used too many others.
    pub(crate) fn corrected_by<C: Corrector>(self, changes_folder: bool) -> Self {
        let Some(own) = self.0 else { return self };
        let wanted = (own as usize) << 1 | usize::from(changes_folder);
        let is_mine = |slot: &AtomicUsize| {
            slot.compare_exchange(0, wanted, Relaxed, Relaxed)
                .err()
                .is_none_or(|held| held == wanted)
        };
        let relays: [Callback; VISITORS.len()] = [
            relay::<C, 0>,
            relay::<C, 1>,
            relay::<C, 2>,
            relay::<C, 3>,
            relay::<C, 4>,
            relay::<C, 5>,
            relay::<C, 6>,
            relay::<C, 7>,
        ];
        VISITORS.iter().position(is_mine).map_or(self, |slot| Self(Some(relays[slot])))
    }
}

extern "C" fn relay<C: Corrector, const SLOT: usize>(
    path: Str,
    seen: Out<libc::stat>,
    kind: c_int,
    position: Out<Position>,
) -> c_int {
    visit::<C>(VISITORS[SLOT].load(Relaxed), path, seen, kind, position)
}

#[inline(never)]
fn visit<C: Corrector>(
    slot: usize,
    path: Str,
    seen: Out<libc::stat>,
    kind: c_int,
    position: Out<Position>,
) -> c_int {
    // SAFETY: `corrected_by` put a visitor there. Zeros are a valid record.
    let (own, mut truth) = unsafe { (transmute::<usize, Callback>(slot >> 1), zeroed()) };
    let name = || {
        let offset = position.with(|position| usize::try_from(position.name_offset))?.ok()?;
        CStr::from_bytes_with_nul(path.get()?.to_bytes_with_nul().get(offset..)?).ok()
    };
    let reachable = if slot & 1 == 1 { name().map_or(path, Str::from) } else { path };
    // SAFETY: it is not used after this call.
    let truth = unsafe { Out::lending(&raw mut truth) };
    match C::correct(reachable, kind, seen, truth) {
        Some(kind) => own(path, truth, kind, position),
        None => own(path, seen, kind, position),
    }
}

/// The filter of `scandir`.
pub type Filter = Option<extern "C" fn(Entry) -> c_int>;
/// The comparison of `scandir`.
pub type Order = Option<unsafe extern "C" fn(*const c_void, *const c_void) -> c_int>;

/// `struct dirent ***`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Entries<'a>(*mut *mut Entry, PhantomData<&'a ()>);

impl Entries<'_> {
    /// Frees those that `keep` rejects, sorts the rest, and gives their number. `count` must be what
    /// `scandir` has just returned for this list.
    pub(crate) fn sift(self, count: c_int, keep: impl Fn(Entry) -> bool, order: Order) -> c_int {
        let Ok(total @ 1..) = usize::try_from(count) else { return count };
        let mut kept = 0;
        // SAFETY: the list has that many entries, each from `malloc`, and `order` came with it.
        unsafe {
            let list = *self.0;
            for entry in (0..total).map(|index| *list.add(index)) {
                if keep(entry) {
                    *list.add(kept) = entry;
                    kept += 1;
                } else {
                    libc::free(transmute::<Entry, *mut c_void>(entry));
                }
            }
            if order.is_some() {
                libc::qsort(list.cast(), kept, size_of::<Entry>(), order);
            }
            // As the C library leaves it, so programs do not free an empty list.
            if kept == 0 {
                libc::free(list.cast());
                *self.0 = core::ptr::null_mut();
            }
        }
        kept.try_into().unwrap_or(count)
    }
}
