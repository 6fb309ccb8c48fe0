//! Keeping a forked child's writes from its parent, even where the kernel refuses a
//! copy-on-write mapping or the store's file is out of reach.
#![allow(unsafe_code)]

use std::ops::Range;

use super::link::Files;
use crate::sys::Mapping;

/// Of pages that the caller holds. `None` if there is no memory for it.
pub(super) fn snapshot(mapping: &Mapping, pages: &Range<u64>) -> Option<Vec<u8>> {
    let (mut copy, len) = (Vec::<u8>::new(), (pages.end - pages.start) as usize);
    copy.try_reserve_exact(len).ok()?;
    // SAFETY: both ranges are mapped and `len` long. What another thread writes meanwhile may or
    // may not be copied, as with the rest of a process that forks.
    unsafe {
        copy.as_mut_ptr().copy_from_nonoverlapping(mapping.address(pages), len);
        copy.set_len(len);
    }
    Some(copy)
}

/// Makes pages of the writable `mapping` the child's own. `earlier` is a snapshot of them, if the
/// parent is still writing them in place. Only for a child that has yet to return from `fork`.
pub(super) fn sever(
    mapping: &Mapping,
    files: &Files,
    pages: &Range<u64>,
    earlier: Option<Vec<u8>>,
) {
    // SAFETY: this is the mapped file, and turning private keeps the contents.
    let remap = |arena| unsafe { mapping.remap(arena, pages, true) };
    if earlier.is_none() && files.arena.get().and_then(remap).is_ok() {
        return;
    }
    let copy = earlier.or_else(|| snapshot(mapping, pages));
    // SAFETY: the child has no other thread, and the pages are filled next.
    let Some(copy) = copy.filter(|_| unsafe { mapping.remap_blank(pages) }.is_ok()) else {
        let why = b"ebbtide: this forked process ends, because it has no memory or mappings \
            left to keep its writes from its parent's arrays. Is vm.max_map_count too low?\n";
        let _ = rustix::io::write(std::io::stderr(), why);
        std::process::abort();
    };
    // SAFETY: the pages are mapped and writable, and the copy is of their size.
    unsafe { mapping.address(pages).copy_from_nonoverlapping(copy.as_ptr(), copy.len()) };
}
