//! A value that is set once, and that nobody ever waits for.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicU8, Ordering};

const EMPTY: u8 = 0;
const FILLING: u8 = 1;
const FULL: u8 = 2;

/// For statics: its value is never dropped.
pub(crate) struct Once<T>(AtomicU8, UnsafeCell<MaybeUninit<T>>);

// SAFETY: one thread writes the value, and the others see it only after that.
unsafe impl<T: Send + Sync> Sync for Once<T> {}

impl<T> Once<T> {
    pub(crate) const fn new() -> Self {
        Self(AtomicU8::new(EMPTY), UnsafeCell::new(MaybeUninit::uninit()))
    }

    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: once full, the value is there and never written again.
        (self.0.load(Ordering::Acquire) == FULL)
            .then(|| unsafe { (*self.1.get()).assume_init_ref() })
    }

    /// Gives the first value that was set, or `None` while another thread is setting it.
    pub(crate) fn set(&self, value: T) -> Option<&T> {
        if self.0.compare_exchange(EMPTY, FILLING, Ordering::Relaxed, Ordering::Relaxed).is_ok() {
            // SAFETY: only one caller gets here, and nobody reads before it is full.
            unsafe { (*self.1.get()).write(value) };
            self.0.store(FULL, Ordering::Release);
        }
        self.get()
    }
}
