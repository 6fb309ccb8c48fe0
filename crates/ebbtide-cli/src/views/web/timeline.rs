//! The last ten minutes of the stores' memory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use ebbtide::Stats;
use serde_json::{Value, json};

use crate::survey::{Silence, Survey};

const SPAN: Duration = Duration::from_secs(600);

struct Sample {
    at: Instant,
    live_bytes: u64,
    warm_bytes: u64,
    cached_bytes: u64,
    spilled_bytes: u64,
    /// What the stores that have stopped answering last held.
    unknown_bytes: u64,
}

impl Sample {
    fn of(survey: &Survey) -> Self {
        let sum = |figure: fn(&Stats) -> u64| {
            let stats = survey.followed().filter_map(|store| store.stats.as_ref().ok());
            stats.map(figure).fold(0, u64::saturating_add)
        };
        let silent =
            survey.followed().filter(|store| !matches!(store.stats, Ok(_) | Err(Silence::Gone)));
        let last_held = silent.filter_map(|store| store.last_stats.as_ref());
        let last_held = last_held.flat_map(|stats| {
            [stats.live_bytes, stats.warm_bytes, stats.cached_bytes, stats.spilled_bytes]
        });
        Self {
            at: Instant::now(),
            live_bytes: sum(|stats| stats.live_bytes),
            warm_bytes: sum(|stats| stats.warm_bytes),
            cached_bytes: sum(|stats| stats.cached_bytes),
            spilled_bytes: sum(|stats| stats.spilled_bytes),
            unknown_bytes: last_held.fold(0, u64::saturating_add),
        }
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
            let parts = [
                sample.live_bytes,
                sample.warm_bytes,
                sample.cached_bytes,
                sample.spilled_bytes,
                sample.unknown_bytes,
            ];
            let held_bytes = parts.into_iter().fold(0, u64::saturating_add);
            high_bytes = held_bytes.max(high_bytes);
            json!({
                "ago": sample.at.elapsed().as_millis() as f64 / 1000.0,
                "live": sample.live_bytes,
                "warm": sample.warm_bytes,
                "cached": sample.cached_bytes,
                "spilled": sample.spilled_bytes,
                "unknown": sample.unknown_bytes,
                "returned": high_bytes - held_bytes,
            })
        });
        points.collect()
    }
}
