//! One loader of one process.

use std::collections::VecDeque;

use ebbtide_meter::Figure::*;
use ebbtide_meter::{Figures, LoaderLabel, Sheet};

use super::crew::{Crews, Work};
use crate::survey::loaders::{LiveLoader, RECENT};

pub(crate) struct Loader {
    pub label: LoaderLabel,
    pub pid: u32,
    pub sheet: Sheet,
    pub crews: Crews,
    pub is_alive: bool,
    /// When its process was last known to be alive.
    seen_at: u64,
    /// Moments, each with the time that had been waited and looped by then.
    recent: VecDeque<[u64; 3]>,
}

impl Loader {
    pub(super) fn new(label: LoaderLabel, pid: u32, sheet: Sheet) -> Self {
        let (crews, recent) = (Crews::default(), [[0; 3]].into());
        Self { label, pid, sheet, crews, is_alive: true, seen_at: 0, recent }
    }

    pub(super) fn update(&mut self, is_alive: impl Fn(u32) -> bool, now: u64) {
        self.crews.close_unless(self.pid, &is_alive);
        self.is_alive &= is_alive(self.pid);
        if !self.is_alive {
            return self.recent.clear();
        }
        self.seen_at = now;
        let figures = self.figures();
        self.recent.push_back([now, figures[WaitTime], figures[LoopTime]]);
        let is_old = |[at, ..]: &[u64; 3]| u128::from(now - at) >= RECENT.as_nanos();
        while self.recent.get(1).is_some_and(is_old) {
            self.recent.pop_front();
        }
    }

    /// With the wait that is under way, since a loader that hangs must not look well.
    pub(crate) fn figures(&self) -> Figures {
        let figures = self.sheet.figures();
        let mut open = Figures::default();
        if figures[WaitingSince] != 0 {
            let time = self.seen_at.saturating_sub(figures[WaitingSince]);
            (open[WaitTime], open[LoopTime]) = (time, time);
        }
        figures.plus(open)
    }

    pub(crate) fn work(&self) -> Work {
        let mut work = self.crews.work();
        if self.label.workers == 0 {
            work.add_sheet(&self.sheet);
        }
        work
    }

    pub(crate) fn live(&self) -> Option<LiveLoader> {
        let (figures, [_, waited, looped]) = (self.figures(), self.recent.front()?);
        let waited = figures[WaitTime].saturating_sub(*waited);
        let looped = figures[LoopTime].saturating_sub(*looped);
        Some(LiveLoader {
            name: self.label.name.clone(),
            rank: self.label.rank,
            pid: self.pid,
            workers: self.label.workers,
            batches: figures[Batches],
            wait_seconds: figures.seconds(WaitTime),
            loop_seconds: figures.seconds(LoopTime),
            wait_share: (looped > 0).then(|| (waited as f64 / looped as f64).min(1.0)),
        })
    }
}
