//! Whether a file may grow, by the memory limits of the process that grows it.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ebbtide_memory::{Gauge, Headroom};
use ebbtide_preload::shm::wire::CREDIT_BYTES;
use rustix::io::{Errno, Result};

use super::holes::Holes;

/// Reading the limits takes ten times as long as the rest of a request.
const FRESH_FOR: Duration = Duration::from_millis(50);

struct Reading {
    at: Instant,
    /// What may be admitted without reading again.
    spare_bytes: u64,
}

impl Reading {
    /// Each request also stands for what its sender wrote on credit, which it does not name.
    fn spend(&mut self, bytes: u64) -> bool {
        let left = self.spare_bytes.checked_sub(bytes.saturating_add(CREDIT_BYTES));
        self.spare_bytes = left.unwrap_or(0);
        left.is_some()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Growth {
    Backed,
    /// With the file's token, if it has a name.
    Sparse(Option<u128>),
}

/// The text of `/proc/PID/cgroup`.
type Cgroup = Vec<u8>;

#[derive(Default)]
pub(super) struct Room {
    readings: HashMap<Cgroup, Reading>,
    holes: HashMap<Cgroup, Holes>,
}

impl Room {
    /// `pid` is `None` for a process out of sight, which is taken to share our limits.
    pub(super) fn of(pid: Option<u32>) -> Headroom {
        pid.map_or_else(Gauge::of_this_process, Gauge::of_process).read()
    }

    /// `EBUSY` if that depends on `backing_bytes`, which others have been granted, and of which
    /// an unknown part already shows as used.
    pub(super) fn admit(
        &mut self,
        pid: Option<u32>,
        growth: Growth,
        bytes: u64,
        backing_bytes: u64,
    ) -> Result<()> {
        let cgroup = pid.and_then(|pid| std::fs::read(format!("/proc/{pid}/cgroup")).ok());
        let pid = pid.filter(|_| cgroup.is_some());
        let cgroup = cgroup.unwrap_or_default();
        // Real data is never refused for holes that may stay empty.
        let Growth::Sparse(token) = growth else {
            return self.fit(pid, &cgroup, bytes, backing_bytes);
        };
        let hole_bytes = self.holes.get(&cgroup).map_or(0, |holes| holes.bytes_apart_from(token));
        self.fit(pid, &cgroup, bytes.saturating_add(hole_bytes), backing_bytes)?;
        if let Some(token) = token {
            self.holes.entry(cgroup).or_default().set(token, bytes);
        }
        Ok(())
    }

    fn fit(
        &mut self,
        pid: Option<u32>,
        cgroup: &Cgroup,
        bytes: u64,
        backing_bytes: u64,
    ) -> Result<()> {
        self.readings.retain(|_, reading| reading.at.elapsed() < FRESH_FOR);
        if self.readings.get_mut(cgroup).is_some_and(|reading| reading.spend(bytes)) {
            return Ok(());
        }
        let left = Self::of(pid).free_bytes.checked_sub(bytes).ok_or(Errno::NOSPC)?;
        let spare_bytes = left.checked_sub(backing_bytes).ok_or(Errno::BUSY)? / 2;
        self.readings.insert(cgroup.clone(), Reading { at: Instant::now(), spare_bytes });
        Ok(())
    }

    /// As [`Holes::tighten`].
    pub(super) fn tighten(&mut self, measure: impl Fn(u128) -> Option<u64>) {
        self.holes.values_mut().for_each(|holes| holes.tighten(&measure));
    }

    /// For a file that has lost its last name.
    pub(super) fn forget(&mut self, token: u128) {
        self.holes.retain(|_, holes| {
            holes.set(token, 0);
            !holes.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_writes_use_up_a_reading_as_fast_as_they_fill_the_file() {
        let mut reading = Reading { at: Instant::now(), spare_bytes: 10 * CREDIT_BYTES };
        assert_eq!((0..100).filter(|_| reading.spend(8192)).count(), 9);
    }
}
