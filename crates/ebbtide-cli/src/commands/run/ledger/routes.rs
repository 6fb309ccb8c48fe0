//! The job's payload, by the route that it took.

use ebbtide_meter::route::Route;
use ebbtide_meter::{Figure, Sheet};

const MOST_OPEN_SHEETS: usize = 16_384;

#[derive(Clone, Copy, Default)]
pub(crate) struct Count {
    pub batches: u64,
    pub bytes: u64,
}

impl Count {
    fn add(&mut self, sheet: &Sheet) {
        let figures = sheet.figures();
        self.batches = self.batches.saturating_add(figures[Figure::Batches]);
        self.bytes = self.bytes.saturating_add(figures[Figure::Bytes]);
    }
}

#[derive(Default)]
pub(crate) struct Routes {
    closed: Vec<(Route, Count)>,
    /// Each with its writer.
    open: Vec<(Route, u32, Sheet)>,
}

impl Routes {
    pub(super) fn open(&mut self, route: Route, pid: u32, sheet: Sheet) {
        if self.open.len() < MOST_OPEN_SHEETS {
            self.open.push((route, pid, sheet));
        }
    }

    pub(super) fn close_unless(&mut self, is_alive: impl Fn(u32) -> bool) {
        for (route, _, sheet) in self.open.extract_if(.., |(_, pid, _)| !is_alive(*pid)) {
            route.entry(&mut self.closed, |_| Count::default()).add(&sheet);
        }
    }

    pub(crate) fn carried(&self) -> Count {
        let carried = self.totals().into_iter().find(|(route, _)| *route == Route::Store);
        carried.map(|(_, count)| count).unwrap_or_default()
    }

    /// The most bytes first.
    pub(crate) fn totals(&self) -> Vec<(Route, Count)> {
        let mut totals = self.closed.clone();
        for (route, _, sheet) in &self.open {
            route.clone().entry(&mut totals, |_| Count::default()).add(sheet);
        }
        totals.sort_by_key(|(_, count)| std::cmp::Reverse(count.bytes));
        totals
    }
}
