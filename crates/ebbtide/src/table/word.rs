//! The only operations used on shared words. All but `write` are sequentially consistent.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Release, SeqCst};

use crate::guards::widen_race;

pub(crate) type Word = AtomicU64;

pub(crate) trait Shared {
    fn get(&self) -> u64;
    /// For a word that a later sequentially consistent operation publishes.
    fn write(&self, value: u64);
    fn replace(&self, value: u64) -> u64;
    fn swap_if(&self, expected: u64, value: u64) -> bool;
    fn set_bits(&self, bits: u64) -> u64;
    fn clear_bits(&self, bits: u64);
    fn increment(&self) -> u64;

    /// Like `set_bits`, but leaves the cache line shared where the bits are usually set.
    #[inline]
    fn raise(&self, bits: u64) {
        if self.get() & bits != bits {
            self.set_bits(bits);
        }
    }
}

/// Where the model checker may switch to another process, or kill this one.
#[inline]
fn step(word: &Word) -> &Word {
    #[cfg(all(test, loom))]
    super::model::before_access(word);
    word
}

impl Shared for Word {
    #[inline]
    fn get(&self) -> u64 {
        step(self).load(SeqCst)
    }

    #[inline]
    fn write(&self, value: u64) {
        step(self).store(value, Release);
    }

    #[inline]
    fn replace(&self, value: u64) -> u64 {
        step(self).swap(value, SeqCst)
    }

    #[inline]
    fn swap_if(&self, expected: u64, value: u64) -> bool {
        widen_race();
        step(self).compare_exchange(expected, value, SeqCst, SeqCst).is_ok()
    }

    #[inline]
    fn set_bits(&self, bits: u64) -> u64 {
        widen_race();
        step(self).fetch_or(bits, SeqCst)
    }

    #[inline]
    fn clear_bits(&self, bits: u64) {
        step(self).fetch_and(!bits, SeqCst);
    }

    #[inline]
    fn increment(&self) -> u64 {
        step(self).fetch_add(1, SeqCst)
    }
}
