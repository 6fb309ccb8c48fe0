//! Ray's `PlasmaAllocator`, and the patch of its virtual table, behind safe types.
#![allow(unsafe_code)]

use core::ffi::c_void;
use core::mem::MaybeUninit;
use core::ops::Range;
use core::ptr::null_mut;

use rustix::fd::BorrowedFd;
use rustix::fs::{self, Mode, OFlags};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};
use rustix_futex_sync::OnceLock;

use super::doubt::Doubt;
use super::raylet::Raylet;

/// What dlmalloc may add to an object, with its header.
const MOST_PADDING_BYTES: u64 = 128;

/// `plasma::Allocation`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Fields {
    address: usize,
    bytes: u64,
    fd: i32,
    mapping_id: i64,
    offset: u64,
    device: i32,
    mapped_bytes: u64,
    is_fallback: u8,
}

/// `std::optional<plasma::Allocation>`.
#[repr(C)]
struct Optional {
    fields: MaybeUninit<Fields>,
    is_present: bool,
}

type Allocate = unsafe extern "C" fn(*mut c_void, usize) -> Optional;
type Count = unsafe extern "C" fn(*mut c_void) -> u64;

/// In the order of [`Raylet::methods`].
#[derive(Clone, Copy)]
#[repr(C)]
struct Methods {
    allocate: Allocate,
    allocate_anywhere: Allocate,
    free: unsafe extern "C" fn(*mut c_void, Fields),
    limit: Count,
    allocated: Count,
    allocated_on_disk: Count,
}

/// What runs in place of the allocator's methods.
pub(super) struct Hooks {
    pub allocate: fn(&Allocator, Request) -> Option<Allocation>,
    pub free: fn(&Allocator, Allocation),
}

struct Patch {
    original: Methods,
    store_start: usize,
    store_bytes: usize,
    hooks: Hooks,
}

static PATCH: OnceLock<Patch> = OnceLock::new();

/// The stock allocator, for the length of one of Ray's calls, which never overlap.
pub(super) struct Allocator {
    this: *mut c_void,
    patch: &'static Patch,
}

/// One of the two ways to allocate. The fallback also takes from the store, if that has room.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub bytes: usize,
    method: Allocate,
}

/// Memory that the allocator has given out, and not had back.
pub(super) struct Allocation(Fields);

/// The store's file and its mapping, which last as long as the raylet.
#[derive(Clone, Copy)]
pub(super) struct Mapping {
    pub file: BorrowedFd<'static>,
    start: usize,
    pub bytes: u64,
}

impl Mapping {
    pub(super) fn addresses(&self) -> Range<usize> {
        self.start..self.start + usize::try_from(self.bytes).unwrap_or(0)
    }
}

impl Allocator {
    pub(super) fn allocate(&self, request: Request) -> Option<Allocation> {
        // SAFETY: Ray made this very call, and the flag says whether the fields were written.
        unsafe {
            let answer = (request.method)(self.this, request.bytes);
            answer.is_present.then(|| Allocation(answer.fields.assume_init()))
        }
    }

    pub(super) fn free(&self, allocation: Allocation) {
        // SAFETY: it came from this allocator, and cannot be copied.
        unsafe { (self.patch.original.free)(self.this, allocation.0) };
    }

    /// By Ray's own count, without what fell back to disk.
    pub(super) fn live_bytes(&self) -> u64 {
        let Methods { allocated, allocated_on_disk, .. } = self.patch.original;
        // SAFETY: each reads a field of `this`.
        unsafe { allocated(self.this).wrapping_sub(allocated_on_disk(self.this)) }
    }

    /// The store with the allocation's place in it, or `None` for an object that fell back to disk.
    pub(super) fn locate(
        &self,
        allocation: &Allocation,
    ) -> Result<Option<(Mapping, Range<u64>)>, Doubt> {
        let Fields { address, bytes, fd, offset, device, mapped_bytes, is_fallback, .. } =
            allocation.0;
        // SAFETY: two words that the allocator's constructor has set for good.
        let (start, store_bytes) = unsafe {
            (*(self.patch.store_start as *const usize), *(self.patch.store_bytes as *const u64))
        };
        let place = address.wrapping_sub(start) as u64;
        if place >= store_bytes && is_fallback == 1 {
            return Ok(None);
        }
        let is_inside = (8..store_bytes).contains(&place) && bytes <= store_bytes - place;
        if !is_inside
            || fd < 0
            || (offset, mapped_bytes, device, is_fallback) != (place, store_bytes, 0, 0)
        {
            return Err(Doubt::Allocation);
        }
        // SAFETY: that word is in the mapping. dlmalloc has just written the chunk's size there.
        let chunk_bytes = unsafe { ((address - 8) as *const u64).read_unaligned() } & !7;
        if !(bytes..=bytes + MOST_PADDING_BYTES).contains(&chunk_bytes) {
            return Err(Doubt::Allocation);
        }
        // SAFETY: Ray closes a file only with its mapping, and refuses to unmap the store.
        let file = unsafe { BorrowedFd::borrow_raw(fd) };
        Ok(Some((Mapping { file, start, bytes: store_bytes }, place..place + bytes)))
    }
}

/// Checks this process, and routes its allocator's calls through `hooks`. Only before `main`.
pub(super) fn patch(hooks: Hooks) -> Result<(), Doubt> {
    let raylet = read_own_file().map_err(|error| Doubt::Kernel("read the raylet", error))??;
    // SAFETY: it only reads the process's auxiliary vector.
    let shift = unsafe { libc::getauxval(libc::AT_ENTRY) }.wrapping_sub(raylet.entry);
    let loaded = |address: u64| usize::try_from(address.wrapping_add(shift)).unwrap_or(0);
    let slots = loaded(raylet.slots);
    // SAFETY: the file that is this program puts the table there.
    if unsafe { *(slots as *const [usize; 6]) } != raylet.methods.map(loaded) {
        return Err(Doubt::Layout);
    }
    // SAFETY: each slot holds the function whose mangled name has that signature.
    let original = unsafe { *(slots as *const Methods) };
    let (store_start, store_bytes) = (loaded(raylet.store_start), loaded(raylet.store_bytes));
    PATCH.get_or_init(|| Patch { original, store_start, store_bytes, hooks });
    let (pages, bytes) =
        ((slots - slots % 4096) as *mut c_void, slots % 4096 + size_of::<Methods>());
    // SAFETY: no other thread runs yet, and the loader had made these pages read-only.
    unsafe {
        mm::mprotect(pages, bytes, MprotectFlags::READ | MprotectFlags::WRITE)
            .map_err(|error| Doubt::Kernel("patch the raylet", error))?;
        *(slots as *mut Methods) = Methods { allocate, allocate_anywhere, free, ..original };
        let _ = mm::mprotect(pages, bytes, MprotectFlags::READ);
    }
    Ok(())
}

fn read_own_file() -> rustix::io::Result<Result<Raylet, Doubt>> {
    let file = fs::open(c"/proc/self/exe", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    let bytes = usize::try_from(fs::fstat(&file)?.st_size).unwrap_or(0);
    // SAFETY: nobody can write a running program's file, and `Raylet` borrows nothing from it.
    unsafe {
        let start = mm::mmap(null_mut(), bytes, ProtFlags::READ, MapFlags::PRIVATE, &file, 0)?;
        let raylet = Raylet::read(core::slice::from_raw_parts(start.cast(), bytes));
        mm::munmap(start, bytes).map(|()| raylet)
    }
}

fn answer(this: *mut c_void, bytes: usize, method: fn(&Methods) -> Allocate) -> Optional {
    let allocation = PATCH.get().and_then(|patch| {
        let request = Request { bytes, method: method(&patch.original) };
        (patch.hooks.allocate)(&Allocator { this, patch }, request)
    });
    match allocation {
        Some(Allocation(fields)) => Optional { fields: MaybeUninit::new(fields), is_present: true },
        None => Optional { fields: MaybeUninit::uninit(), is_present: false },
    }
}

extern "C" fn allocate(this: *mut c_void, bytes: usize) -> Optional {
    answer(this, bytes, |methods| methods.allocate)
}

extern "C" fn allocate_anywhere(this: *mut c_void, bytes: usize) -> Optional {
    answer(this, bytes, |methods| methods.allocate_anywhere)
}

extern "C" fn free(this: *mut c_void, fields: Fields) {
    if let Some(patch) = PATCH.get() {
        (patch.hooks.free)(&Allocator { this, patch }, Allocation(fields));
    }
}
