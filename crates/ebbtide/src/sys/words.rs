//! A file that every process reads and writes as atomic words, and in no other way.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use super::mapping::Mapping;
use super::pages::page_bytes;
use crate::units::to_usize;

/// The file from its start, which must be sealed against shrinking.
#[derive(Debug)]
pub(crate) struct SharedWords(Mapping);

impl SharedWords {
    pub(crate) fn map(fd: BorrowedFd<'_>, bytes: u64) -> io::Result<Self> {
        Mapping::shared(fd, bytes, true).map(Self)
    }

    pub(crate) fn mapping(&self) -> &Mapping {
        &self.0
    }

    #[inline]
    pub(crate) fn words(&self) -> &[AtomicU64] {
        let start = self.0.address(&(0..0)).cast();
        // SAFETY: the mapping is aligned, writable and lives as long as `self`; the file cannot
        // shrink; and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(start, to_usize(self.0.bytes() / 8)) }
    }
}

/// Some words in a mapping of other things, which the caller keeps backed and unmoved.
#[derive(Clone, Debug)]
pub(crate) struct WordArray<const N: usize> {
    mapping: Arc<Mapping>,
    start: u64,
}

impl<const N: usize> WordArray<N> {
    /// `None` unless they are aligned, writable and all in the mapping.
    pub(crate) fn new(mapping: Arc<Mapping>, start: u64) -> Option<Self> {
        let fits = mapping.covers(&(start..start.checked_add(8 * N as u64)?));
        (fits && mapping.is_writable() && start.is_multiple_of(8))
            .then_some(Self { mapping, start })
    }

    #[inline]
    pub(crate) fn get(&self) -> &[AtomicU64; N] {
        // SAFETY: `new` has checked the place, and any bits are a valid atomic.
        unsafe { &*self.mapping.address(&(self.start..self.start)).cast() }
    }
}

/// As much of the file as has been needed, since address space may be limited.
///
/// Growing maps the file again at twice the size. It takes no lock, so a fork cannot interrupt it.
#[derive(Debug)]
pub(crate) struct GrowingWords {
    /// From `Box::into_raw`. Each keeps the smaller ones, to which there may be references.
    largest: AtomicPtr<Level>,
    file_bytes: u64,
}

struct Level {
    words: SharedWords,
    smaller: *mut Level,
}

impl GrowingWords {
    pub(crate) fn map(fd: BorrowedFd<'_>, first_bytes: u64, file_bytes: u64) -> io::Result<Self> {
        let words = SharedWords::map(fd, first_bytes)?;
        let first = Box::new(Level { words, smaller: std::ptr::null_mut() });
        Ok(Self { largest: Box::into_raw(first).into(), file_bytes })
    }

    #[inline]
    fn largest(&self) -> &Level {
        // SAFETY: the pointer is to a complete level, and none is freed before `self`.
        unsafe { &*self.largest.load(Acquire) }
    }

    #[inline]
    pub(crate) fn mapped(&self) -> &[AtomicU64] {
        self.largest().words.words()
    }

    /// `None` if the file is shorter, or there is no address space for it.
    #[cold]
    pub(crate) fn map_at_least(&self, count: usize) -> Option<&[AtomicU64]> {
        let needed_bytes = Some(count as u64 * 8).filter(|bytes| *bytes <= self.file_bytes)?;
        loop {
            let level = self.largest();
            if level.words.words().len() >= count {
                return Some(level.words.words());
            }
            let bytes = (2 * level.words.0.bytes()).clamp(needed_bytes, self.file_bytes);
            let mapping = level.words.0.again(bytes.next_multiple_of(page_bytes())).ok()?;
            let smaller = std::ptr::from_ref(level).cast_mut();
            let larger = Box::into_raw(Box::new(Level { words: SharedWords(mapping), smaller }));
            if self.largest.compare_exchange(smaller, larger, AcqRel, Acquire).is_err() {
                // SAFETY: another thread was quicker, so nobody has seen this box.
                drop(unsafe { Box::from_raw(larger) });
            }
        }
    }
}

impl Drop for GrowingWords {
    fn drop(&mut self) {
        let mut next = *self.largest.get_mut();
        while !next.is_null() {
            // SAFETY: each level is in the list once, and all references borrowed from `self`.
            next = unsafe { Box::from_raw(next) }.smaller;
        }
    }
}
