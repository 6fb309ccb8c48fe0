//! Noticing that a job without `--shm` fills the real `/dev/shm`.
//!
//! The program then dies and its files go, so the moment has to be caught.

use std::time::Duration;

use ebbtide::Size;
use ebbtide_preload::shm::names::DEV_SHM;

use crate::output::say;

/// No program backs new pages faster.
const BYTES_PER_MILLISECOND: u64 = 4 << 20;

pub(super) struct Filling {
    size_bytes: u64,
    /// With less than this free, it counts as full.
    full_below_bytes: u64,
    free_bytes: u64,
}

impl Filling {
    /// `None` if it has no limit, or is full already.
    pub(super) fn from_now() -> Option<Self> {
        let (size_bytes, free_bytes) = size_and_free_bytes()?;
        let full_below_bytes = (free_bytes / 16).min(BYTES_PER_MILLISECOND);
        (full_below_bytes > 0).then_some(Self { size_bytes, full_below_bytes, free_bytes })
    }

    /// How long it is safe to look away, or `None` once it has been seen full.
    pub(super) fn look(&mut self) -> Option<Duration> {
        let free_bytes = size_and_free_bytes()?.1;
        if free_bytes < self.full_below_bytes {
            say(format_args!(
                "/dev/shm ({}) has filled up. Under `ebbtide run --shm` it has no size limit.",
                Size(self.size_bytes)
            ));
            return None;
        }
        let is_falling = free_bytes < std::mem::replace(&mut self.free_bytes, free_bytes);
        let at_least = if is_falling { 1 } else { 16 };
        Some(Duration::from_millis((free_bytes / BYTES_PER_MILLISECOND).clamp(at_least, 1000)))
    }
}

fn size_and_free_bytes() -> Option<(u64, u64)> {
    let room = rustix::fs::statvfs(DEV_SHM).ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(room.f_frsize);
    Some((bytes(room.f_blocks), bytes(room.f_bavail)))
}
