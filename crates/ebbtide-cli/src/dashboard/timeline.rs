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

#[derive(Default)]
pub(super) struct Timeline(VecDeque<Sample>);

impl Timeline {
    pub(super) fn record(&mut self, survey: &Survey) {
        let sum = |figure: fn(&Stats) -> u64| {
            let stats = survey.stores.iter().filter_map(|store| store.stats.as_ref().ok());
            stats.map(figure).fold(0, u64::saturating_add)
        };
        self.0.retain(|sample| sample.at.elapsed() < SPAN);
        self.0.push_back(Sample {
            at: Instant::now(),
            live_bytes: sum(|stats| stats.live_bytes),
            warm_bytes: sum(|stats| stats.warm_bytes),
        });
    }

    /// Returned memory is how far the stores have ebbed from their highest mark so far.
    pub(super) fn to_json(&self) -> Value {
        let mut high_bytes = 0;
        let points = self.0.iter().map(|sample| {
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
