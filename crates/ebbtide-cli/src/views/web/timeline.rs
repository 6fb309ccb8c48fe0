//! The last ten minutes of the stores' memory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ebbtide::Stats;
use serde_json::{Value, json};

use crate::survey::Survey;

const SPAN: Duration = Duration::from_secs(600);

struct Sample {
    at: Instant,
    live_bytes: u64,
    warm_bytes: u64,
}

impl Sample {
    fn of(survey: &Survey) -> Self {
        let sum = |figure: fn(&Stats) -> u64| {
            let stats = survey.stores.iter().filter_map(|store| store.stats.as_ref().ok());
            stats.map(figure).fold(0, u64::saturating_add)
        };
        let (live_bytes, warm_bytes) =
            (sum(|stats| stats.live_bytes), sum(|stats| stats.warm_bytes));
        Self { at: Instant::now(), live_bytes, warm_bytes }
    }
}

#[derive(Default)]
pub(super) struct Timeline(VecDeque<Sample>);

impl Timeline {
    pub(super) fn record(&mut self, survey: &Survey) {
        self.0.retain(|sample| sample.at.elapsed() < SPAN);
        self.0.push_back(Sample::of(survey));
    }

    /// It ends at `survey`, so that it agrees with the tables beside it. Returned memory is how
    /// far the stores have ebbed from their highest mark so far.
    pub(super) fn to_json(&self, survey: &Survey) -> Value {
        let (now, mut high_bytes) = (Sample::of(survey), 0);
        let points = self.0.iter().chain([&now]).map(|sample| {
            let held_bytes = sample.live_bytes.saturating_add(sample.warm_bytes);
            high_bytes = held_bytes.max(high_bytes);
            json!({
                "ago": sample.at.elapsed().as_millis() as f64 / 1000.0,
                "live": sample.live_bytes,
                "warm": sample.warm_bytes,
                "returned": high_bytes - held_bytes,
            })
        });
        points.collect()
    }
}
