//! Waiting that has a deadline and can be interrupted.

use std::time::{Duration, Instant};

use crate::{Error, Result};

/// The longest that any call blocks without asking whether to go on.
pub(crate) const SLICE: Duration = Duration::from_millis(100);

/// How long a call waits, for room or for the keeper, unless the caller says otherwise.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a call may wait, and how it learns that its caller has given up.
#[derive(Clone, Copy)]
pub struct Deadline<'a> {
    at: Option<Instant>,
    interrupted: &'a dyn Fn() -> bool,
}

impl<'a> Deadline<'a> {
    /// `None` waits for ever.
    pub fn new(timeout: Option<Duration>, interrupted: &'a dyn Fn() -> bool) -> Self {
        let at = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        Self { at, interrupted }
    }

    /// One that cannot be interrupted.
    pub fn after(timeout: Duration) -> Self {
        Self::new(Some(timeout), &|| false)
    }

    /// For a call that may ask the keeper, but waits for nothing else.
    pub fn now() -> Self {
        Self::after(Duration::ZERO)
    }

    /// Even this gives up on a keeper that is silent for 30 s.
    #[inline]
    pub fn never() -> Self {
        Self::new(None, &|| false)
    }

    /// For one step of a longer call.
    pub(crate) fn within(self, timeout: Duration) -> Self {
        Self::new(Some(timeout), self.interrupted)
    }

    /// How long to block next: zero once the deadline has passed.
    pub(crate) fn slice(&self) -> Duration {
        let left = |at: Instant| at.saturating_duration_since(Instant::now());
        self.at.map_or(SLICE, left).min(SLICE)
    }

    pub(crate) fn slice_ms(&self) -> u16 {
        self.slice().as_micros().div_ceil(1000).try_into().unwrap_or(u16::MAX)
    }

    pub(crate) fn is_over(&self) -> bool {
        self.slice().is_zero()
    }

    /// May run the caller's signal handlers, so never call it with a lock held.
    pub fn check(&self) -> Result<()> {
        if (self.interrupted)() { Err(Error::Interrupted) } else { Ok(()) }
    }
}
