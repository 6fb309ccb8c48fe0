//! Fits glibc's heap to a worker's churn, and gives the heap back when the worker rests.
//!
//! A worker allocates a batch's samples and frees them all at once. glibc returns that memory
//! and faults it in again for the next batch, which can cost more than the work itself.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::Duration;

use ebbtide_memory::Gauge;
use ebbtide_meter::minor_faults;

const MIB: u64 = 1 << 20;
/// Less churn than this is not worth taking over from glibc's own adaptation.
const WORTHWHILE_BYTES: u64 = 256 * 1024;
/// As far as glibc would raise its own thresholds. Setting either ends its adaptation, so we
/// never go below that while the worker is busy.
const GLIBC_MMAP_BYTES: u64 = 32 * MIB;
const MOST_KEPT_BYTES: u64 = 1024 * MIB;
/// The size of the heaps that make up a thread's arena.
const THREAD_HEAP_BYTES: u64 = 64 * MIB;
const DEFAULT_TOP_PAD_BYTES: u64 = 128 * 1024;
const ARENA_WORTH_TRIMMING_BYTES: u64 = 2 * MIB;
/// The smallest `free` at which glibc thinks of trimming.
const TRIMMING_FREE_BYTES: usize = 64 * 1024;
const WATCH_PAUSE: Duration = Duration::from_millis(250);
const IDLE_PAUSES: u32 = 8;

/// The process whose watcher is running, since a forked child has none.
static WATCHED_PID: AtomicU32 = AtomicU32::new(0);
static IS_WORKER: AtomicBool = AtomicBool::new(false);
static BATCHES: AtomicU64 = AtomicU64::new(0);
static FAULTS: AtomicU64 = AtomicU64::new(0);
/// How much freed memory glibc is now told to keep.
static KEPT_BYTES: AtomicU64 = AtomicU64::new(0);

pub(super) fn note_batch(batch_bytes: u64, is_worker: bool) {
    BATCHES.fetch_add(1, Relaxed);
    if batch_bytes < WORTHWHILE_BYTES / 4 || !is_ours_to_tune() {
        return;
    }
    let faults = minor_faults();
    let previous = FAULTS.swap(faults, Relaxed);
    // The first batch also paid for imports. Huge pages hide faults, but a batch is made of at
    // least its own size in samples.
    let faulted_bytes = if previous == 0 { 0 } else { faults.saturating_sub(previous) * 4096 };
    IS_WORKER.store(is_worker, Relaxed);
    make_room_for(faulted_bytes.max(batch_bytes));
}

pub(super) fn note_unpickling(bytes: u64) {
    if bytes >= WORTHWHILE_BYTES && is_ours_to_tune() {
        BATCHES.fetch_add(1, Relaxed);
        make_room_for(bytes);
    }
}

fn make_room_for(churn_bytes: u64) {
    let wanted = (4 * churn_bytes).clamp(2 * GLIBC_MMAP_BYTES, MOST_KEPT_BYTES);
    let is_watched = WATCHED_PID.load(Relaxed) == std::process::id();
    if churn_bytes < WORTHWHILE_BYTES || (is_watched && wanted <= KEPT_BYTES.load(Relaxed)) {
        return;
    }
    if !is_watched {
        WATCHED_PID.store(std::process::id(), Relaxed);
        // Without the thread that lowers them again, the thresholds are not raised.
        if std::thread::Builder::new().name("ebbtide-heap".into()).spawn(watch).is_err() {
            return WATCHED_PID.store(0, Relaxed);
        }
    }
    KEPT_BYTES.store(wanted, Relaxed);
    keep(wanted);
}

pub(super) fn share_one_arena() {
    if is_ours_to_tune() {
        set(libc::M_ARENA_MAX, 1);
    }
}

/// Lives only while the thresholds are raised. It touches no Python object.
fn watch() {
    let (gauge, mut seen, mut idle_pauses) = (Gauge::of_this_process(), 0, 0);
    while idle_pauses < IDLE_PAUSES {
        std::thread::sleep(WATCH_PAUSE);
        let batches = BATCHES.load(Relaxed);
        idle_pauses = if batches == seen { idle_pauses + 1 } else { 0 };
        seen = batches;
        if gauge.read().free_bytes < KEPT_BYTES.load(Relaxed) {
            give_back();
        }
    }
    give_back();
    if IS_WORKER.load(Relaxed) {
        trim_thread_arenas();
    }
    WATCHED_PID.store(0, Relaxed);
}

fn keep(bytes: u64) {
    set(libc::M_TRIM_THRESHOLD, bytes);
    // Before 2.35, glibc refuses more than its own maximum.
    if !set(libc::M_MMAP_THRESHOLD, bytes / 2) {
        set(libc::M_MMAP_THRESHOLD, GLIBC_MMAP_BYTES);
    }
    // A thread's arena drops each heap that empties, whatever the trim threshold, unless that
    // would leave it less than this.
    set(libc::M_TOP_PAD, THREAD_HEAP_BYTES);
}

fn give_back() {
    set(libc::M_TOP_PAD, DEFAULT_TOP_PAD_BYTES);
    set(libc::M_TRIM_THRESHOLD, 2 * GLIBC_MMAP_BYTES);
    set(libc::M_MMAP_THRESHOLD, GLIBC_MMAP_BYTES);
    // SAFETY: it takes the allocator's locks, and releases only free memory.
    unsafe { libc::malloc_trim(0) };
}

/// `malloc_trim` leaves the top of each thread's arena, which only a `free` in that arena
/// returns. A new thread is given an unused arena, or each in turn once no more may be made.
fn trim_thread_arenas() {
    let arenas = arena_sizes();
    if arenas.iter().skip(1).all(|bytes| *bytes < ARENA_WORTH_TRIMMING_BYTES) {
        return;
    }
    set(libc::M_ARENA_MAX, arenas.len() as u64);
    set(libc::M_TRIM_THRESHOLD, DEFAULT_TOP_PAD_BYTES);
    visit_arenas(2 * arenas.len());
    set(libc::M_TRIM_THRESHOLD, 2 * GLIBC_MMAP_BYTES);
}

/// Each thread starts the next, so that all have their arenas at once.
fn visit_arenas(threads: usize) {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(TRIMMING_FREE_BYTES)));
    if threads > 0 {
        let next = std::thread::Builder::new().stack_size(64 * 1024);
        let _ = next.spawn(move || visit_arenas(threads - 1)).map(JoinHandle::join);
    }
}

/// How much each arena has taken from the kernel, the main one first.
fn arena_sizes() -> Vec<u64> {
    let (mut text, mut len) = (std::ptr::null_mut(), 0);
    // SAFETY: closing the stream leaves `len` bytes at `text`, which are ours to free.
    let report = unsafe {
        let stream = libc::open_memstream(&raw mut text, &raw mut len);
        if stream.is_null() {
            return Vec::new();
        }
        libc::malloc_info(0, stream);
        libc::fclose(stream);
        let report = (!text.is_null()).then(|| CStr::from_ptr(text).to_string_lossy().into_owned());
        libc::free(text.cast());
        report.unwrap_or_default()
    };
    let size = |arena: &str| {
        arena.split_once(r#"<system type="current" size=""#)?.1.split('"').next()?.parse().ok()
    };
    report.split("<heap ").skip(1).filter_map(size).collect()
}

fn set(parameter: c_int, bytes: u64) -> bool {
    // SAFETY: these parameters are thresholds, which the allocator reads afresh at each use.
    unsafe { libc::mallopt(parameter, bytes.try_into().unwrap_or(c_int::MAX)) == 1 }
}

/// Not if the user has malloc settings of their own, or has loaded another allocator.
fn is_ours_to_tune() -> bool {
    static OURS: OnceLock<bool> = OnceLock::new();
    *OURS.get_or_init(|| {
        let has_settings = std::env::vars_os().any(|(name, value)| {
            name.as_bytes().starts_with(b"MALLOC_")
                || (name == "GLIBC_TUNABLES" && value.to_string_lossy().contains("glibc.malloc."))
        });
        !has_settings && provider_of(c"malloc") == provider_of(c"gnu_get_libc_version")
    })
}

/// The base address of the library that a name resolves to.
fn provider_of(symbol: &CStr) -> usize {
    // SAFETY: the name is a C string, zeroes are a valid `Dl_info`, and any address may be asked about.
    unsafe {
        let mut info = std::mem::zeroed::<libc::Dl_info>();
        libc::dladdr(libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr()), &raw mut info);
        info.dli_fbase.addr()
    }
}
