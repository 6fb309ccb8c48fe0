//! A loader's workers. A *crew* is those that were started together.

use std::cmp::Reverse;

use ebbtide_meter::Figure::*;
use ebbtide_meter::{Figures, Sheet, SlowSample};

const SLOW_SAMPLES: usize = 5;

pub(crate) struct Worker {
    pub pid: u32,
    pub sheet: Sheet,
}

pub(crate) struct Crew {
    /// When the pass that started it began.
    pub began_at: u64,
    pub workers: Vec<Worker>,
}

/// What one crew's memory grew by.
#[derive(Clone, Default)]
pub(crate) struct Growth {
    pub workers: u64,
    pub sums: Figures,
    /// An attribute of the data set.
    pub suspect: String,
}

impl Growth {
    pub(crate) fn bytes(&self) -> u64 {
        self.sums[CopiedBytes].saturating_add(self.sums[GrownBytes])
    }
}

/// What any number of crews did.
#[derive(Clone, Default)]
pub(crate) struct Work {
    pub crews: u64,
    pub sums: Figures,
    pub most: Figures,
    pub starting_time: u64,
    /// The slowest first.
    pub slow_samples: Vec<SlowSample>,
    /// Of the crew that grew most.
    pub growth: Growth,
}

impl Work {
    pub(super) fn add_sheet(&mut self, sheet: &Sheet) -> Figures {
        let figures = sheet.figures();
        (self.sums, self.most) = (self.sums.plus(figures), self.most.most(figures));
        let samples = &mut self.slow_samples;
        samples.extend(sheet.slow_samples());
        samples.sort_by_key(|sample| (sample.index.clone(), Reverse(sample.time)));
        samples.dedup_by(|later, first| later.index == first.index);
        samples.sort_by_key(|sample| Reverse(sample.time));
        samples.truncate(SLOW_SAMPLES);
        figures
    }

    fn add_crew(&mut self, crew: &Crew) {
        let mut growth = Growth::default();
        for Worker { sheet, .. } in &crew.workers {
            let figures = self.add_sheet(sheet);
            let starting_time = figures[FirstAt].saturating_sub(crew.began_at);
            self.starting_time = self.starting_time.saturating_add(starting_time);
            (growth.workers, growth.sums) = (growth.workers + 1, growth.sums.plus(figures));
            if growth.suspect.is_empty() {
                growth.suspect = sheet.suspect();
            }
        }
        self.crews += 1;
        if growth.bytes() >= self.growth.bytes() {
            self.growth = growth;
        }
    }
}

#[derive(Default)]
pub(crate) struct Crews {
    pub open: Vec<Crew>,
    closed: Work,
}

impl Crews {
    pub(super) fn enlist(&mut self, began_at: u64, worker: Worker) {
        match self.open.iter_mut().find(|crew| crew.began_at == began_at) {
            Some(crew) => crew.workers.push(worker),
            None => self.open.push(Crew { began_at, workers: vec![worker] }),
        }
    }

    /// The latest stays open while its trainer lives, since more of it may still be starting.
    pub(super) fn close_unless(&mut self, trainer: u32, is_alive: impl Fn(u32) -> bool) {
        let older = self.open.len().saturating_sub(is_alive(trainer).into());
        let has_ended = |crew: &mut Crew| !crew.workers.iter().any(|worker| is_alive(worker.pid));
        self.open.extract_if(..older, has_ended).for_each(|crew| self.closed.add_crew(&crew));
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = &Worker> {
        self.open.iter().flat_map(|crew| &crew.workers)
    }

    pub(super) fn work(&self) -> Work {
        let mut work = self.closed.clone();
        self.open.iter().for_each(|crew| work.add_crew(crew));
        work
    }
}
