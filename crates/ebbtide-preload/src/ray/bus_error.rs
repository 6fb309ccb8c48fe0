//! Lets dlmalloc finish a call in which the kernel refuses it a page.
//!
//! It writes the next chunk's header just past a new object, before anyone can know where that is.
//! If we returned that page and `/dev/shm` has since filled up, the write is a bus error. The
//! handler puts a private page there. Freeing the object makes that header void again.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_void};
use core::mem::zeroed;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicI32, AtomicUsize};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::thread::gettid;

use super::plasma::{Allocation, Allocator, Mapping, Request};

const PAGE_BYTES: usize = 4096;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

static THREAD: AtomicI32 = AtomicI32::new(0);
static STORE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
/// The private pages, or 0. The headers of one call lie within two.
static STAND_INS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The kernel had no page for dlmalloc, and nothing is allocated.
pub(super) struct NoPage;

pub(super) fn allocate(
    allocator: &Allocator,
    request: Request,
    store: &Mapping,
) -> Result<Option<Allocation>, NoPage> {
    let addresses = store.addresses();
    THREAD.store(gettid().as_raw_pid(), SeqCst);
    STORE[0].store(addresses.start, SeqCst);
    STORE[1].store(addresses.end, SeqCst);
    // SAFETY: zeros are a valid action, and the handler has the type that its flag asks for.
    let allocation = unsafe {
        let (mut ours, mut rays): (libc::sigaction, libc::sigaction) = (zeroed(), zeroed());
        (ours.sa_sigaction, ours.sa_flags) = (stand_in as *const () as usize, libc::SA_SIGINFO);
        libc::sigaction(libc::SIGBUS, &raw const ours, &raw mut rays);
        let allocation = allocator.allocate(request);
        libc::sigaction(libc::SIGBUS, &raw const rays, null_mut());
        allocation
    };
    let pages = STAND_INS.each_ref().map(|page| page.swap(0, SeqCst));
    if pages == [0, 0] {
        return Ok(allocation);
    }
    allocation.into_iter().for_each(|allocation| allocator.free(allocation));
    for page in pages.into_iter().filter(|page| *page != 0) {
        let (flags, offset) = (MapFlags::SHARED | MapFlags::FIXED, (page - addresses.start) as u64);
        // SAFETY: it puts back the mapping that was there, inside a free chunk. Without it, the
        // raylet and its clients would see different bytes.
        unsafe {
            if mm::mmap(page as _, PAGE_BYTES, WRITABLE, flags, store.file, offset).is_err() {
                libc::abort();
            }
        }
    }
    Err(NoPage)
}

extern "C" fn stand_in(_: c_int, fault: *mut libc::siginfo_t, _: *mut c_void) {
    // Another thread's fault repeats until Ray's handler is back, microseconds from now.
    if gettid().as_raw_pid() != THREAD.load(SeqCst) {
        return;
    }
    // SAFETY: the kernel passes a valid record. A page of the store that cannot be backed is a
    // hole, so nothing in it is lost. Any other fault repeats, and ends the process.
    unsafe {
        let page = (*fault).si_addr() as usize / PAGE_BYTES * PAGE_BYTES;
        let flags = MapFlags::PRIVATE | MapFlags::FIXED;
        if (STORE[0].load(SeqCst)..STORE[1].load(SeqCst)).contains(&page)
            && let Some(record) = STAND_INS.iter().find(|record| record.load(SeqCst) == 0)
            && mm::mmap_anonymous(page as _, PAGE_BYTES, WRITABLE, flags).is_ok()
        {
            record.store(page, SeqCst);
        } else {
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
        }
    }
}
