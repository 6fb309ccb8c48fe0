//! A memory file of figures, which one process writes and the watcher reads.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::figures::{FIGURE_COUNT, Figure, Figures};
use crate::spans::{Ring, Span};

const SLOW_SAMPLES: usize = 5;
const SHEET_BYTES: usize = size_of::<Layout>();

/// Only atomics, so any bytes are valid, and so is another process's write at any time.
#[repr(C)]
struct Layout {
    figures: [AtomicU64; FIGURE_COUNT],
    slow: [Slow; SLOW_SAMPLES],
    suspect: Text,
    spans: Ring,
}

#[repr(C)]
struct Slow {
    time: AtomicU64,
    samples: AtomicU64,
    index: Text,
}

/// Ends at the first zero. What does not fit is cut.
#[repr(C)]
struct Text([AtomicU8; 128]);

impl Text {
    fn set(&self, text: &str) {
        let bytes = text.bytes().chain(std::iter::repeat(0));
        self.0.iter().zip(bytes).for_each(|(cell, byte)| cell.store(byte, Relaxed));
    }

    fn get(&self) -> String {
        let bytes = self.0.iter().map(|cell| cell.load(Relaxed)).take_while(|byte| *byte != 0);
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into()
    }
}

/// One of the samples that took longest.
#[derive(Clone, Debug)]
pub struct SlowSample {
    /// Or its key, as Python would write it.
    pub index: String,
    /// In nanoseconds.
    pub time: u64,
    /// More than one if a batch was timed as a whole. `index` is then its first.
    pub samples: u64,
}

/// A mapping of the file.
pub struct Sheet(NonNull<Layout>);

// SAFETY: it owns a mapping that is only reached through atomics.
unsafe impl Send for Sheet {}
// SAFETY: as above.
unsafe impl Sync for Sheet {}

impl Sheet {
    pub(crate) fn create() -> io::Result<(Self, OwnedFd)> {
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let file = fs::memfd_create("ebbtide-sheet", flags)?;
        fs::ftruncate(&file, SHEET_BYTES as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Ok((Self::open(file.as_fd())?, file))
    }

    /// Refuses a file that is too short, or could become so.
    pub fn open(file: BorrowedFd<'_>) -> io::Result<Self> {
        let is_sealed = fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || usize::try_from(fs::fstat(file)?.st_size) != Ok(SHEET_BYTES) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe { mm::mmap(anywhere, SHEET_BYTES, access, MapFlags::SHARED, file, 0)? };
        NonNull::new(start.cast()).map(Self).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn layout(&self) -> &Layout {
        // SAFETY: the mapping is aligned to a page, lasts until `self` is dropped, and has a file
        // behind all of it that cannot shrink. See `Layout` for its contents.
        unsafe { self.0.as_ref() }
    }

    pub(crate) fn get(&self, figure: Figure) -> u64 {
        self.layout().figures[figure as usize].load(Relaxed)
    }

    pub(crate) fn set(&self, figure: Figure, value: u64) {
        self.layout().figures[figure as usize].store(value, Relaxed);
    }

    /// With one writer, this needs no locked instruction.
    pub(crate) fn add(&self, figure: Figure, amount: u64) {
        self.set(figure, self.get(figure).saturating_add(amount));
    }

    /// As they are now.
    pub fn figures(&self) -> Figures {
        Figures(self.layout().figures.each_ref().map(|figure| figure.load(Relaxed)))
    }

    /// Keeps it in place of the quickest, and returns the time that the next one has to beat.
    pub(crate) fn note_slow(&self, sample: &SlowSample) -> u64 {
        let (slots, time) = (&self.layout().slow, |slot: &Slow| slot.time.load(Relaxed));
        let same = slots.iter().find(|slot| slot.index.get() == sample.index);
        let slot = same.or(slots.iter().min_by_key(|slot| time(slot)));
        if let Some(slot) = slot.filter(|slot| time(slot) < sample.time) {
            slot.index.set(&sample.index);
            slot.samples.store(sample.samples, Relaxed);
            slot.time.store(sample.time, Relaxed);
        }
        slots.iter().map(time).min().unwrap_or(0)
    }

    /// In no order.
    pub fn slow_samples(&self) -> impl Iterator<Item = SlowSample> {
        let samples = self.layout().slow.iter().map(|slot| SlowSample {
            index: slot.index.get(),
            time: slot.time.load(Relaxed),
            samples: slot.samples.load(Relaxed),
        });
        samples.filter(|sample| sample.time > 0)
    }

    pub(crate) fn set_suspect(&self, attribute: &str) {
        self.layout().suspect.set(attribute);
    }

    /// The data set's attribute of which the worker has most in its private memory.
    pub fn suspect(&self) -> String {
        self.layout().suspect.get()
    }

    pub(crate) fn push_span(&self, span: &Span) {
        self.layout().spans.push(span);
    }

    /// The spans since the last call, and how many were lost.
    pub fn drain_spans(&self) -> (Vec<Span>, u64) {
        self.layout().spans.drain()
    }
}

impl Drop for Sheet {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrowed from `self`.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SHEET_BYTES) };
    }
}
