//! All that is known of a job, and `run --report`, which is that as JSON. Every field is a promise.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use ebbtide::Stats;
use ebbtide_meter::SlowSample;
use ebbtide_meter::route::Route;
use serde_json::{Value, json};

use super::diagnosis::Diagnosis;
use super::ledger::Count;
use super::oom::Kill;

const SMALL: &str = "they were small, and so quicker through the pipe";

pub(super) struct Report<'a> {
    pub has_ended: bool,
    pub carried: Count,
    /// Those but the store's, with the most bytes first.
    pub other_routes: Vec<(Route, Count)>,
    /// Of a private store that answers.
    pub stats: Option<Stats>,
    /// Of a shared store that the job has a cache in.
    pub shared_stats: Option<Stats>,
    pub notices: Vec<String>,
    pub loaders: Vec<Diagnosis>,
    pub kills: &'a [Kill],
}

pub(super) fn reason(route: &Route) -> &str {
    match route {
        Route::Fallback(reason) | Route::Bypass(reason) => reason,
        Route::Store | Route::Small => SMALL,
    }
}

impl Report<'_> {
    /// The share of what was carried that needed no new pages.
    pub(super) fn warm_share(&self) -> Option<f64> {
        let stats = self.stats.as_ref().filter(|_| self.carried.bytes > 0)?;
        let cold_bytes = stats.cold_granted_bytes.saturating_sub(stats.cached_peak_bytes);
        Some((1.0 - cold_bytes as f64 / self.carried.bytes as f64).max(0.0))
    }

    /// Those of the store, if a cache in it has been used.
    pub(super) fn cache_stats(&self) -> Option<&Stats> {
        let stats = self.stats.as_ref().or(self.shared_stats.as_ref());
        stats.filter(|stats| stats.cache_hits > 0 || stats.cache_misses > 0)
    }

    fn to_json(&self) -> Value {
        let cache = self.cache_stats().map(|stats| {
            json!({
                "peak_bytes": stats.cached_peak_bytes,
                "hits": stats.cache_hits,
                "misses": stats.cache_misses,
                "is_shared": self.shared_stats.is_some(),
            })
        });
        let bypassed = self.other_routes.iter().map(|(route, count)| {
            json!({ "reason": reason(route), "batches": count.batches, "bytes": count.bytes })
        });
        json!({
            "has_ended": self.has_ended,
            "batches": self.carried.batches,
            "carried_bytes": self.carried.bytes,
            "peak_bytes": self.stats.as_ref().map(|stats| stats.peak_bytes),
            "warm_share": self.warm_share(),
            "cache": cache,
            "bypassed": Value::from_iter(bypassed),
            "notices": self.notices,
            "loaders": Value::from_iter(self.loaders.iter().map(loader)),
            "oom_kills": self.kills,
        })
    }

    /// Replaces an earlier report in one write, so that the file is valid whenever we are killed.
    pub(super) fn write(&self, mut file: &File) -> io::Result<()> {
        let (text, metadata) = (format!("{:#}\n", self.to_json()), file.metadata()?);
        if !metadata.is_file() {
            return if self.has_ended { file.write_all(text.as_bytes()) } else { Ok(()) };
        }
        let mut padded = text.clone().into_bytes();
        padded.resize(text.len().max(metadata.len().try_into().unwrap_or(0)), b' ');
        file.write_all_at(&padded, 0)?;
        file.set_len(text.len() as u64)
    }
}

fn loader(diagnosis: &Diagnosis) -> Value {
    let (profile, memory) = (&diagnosis.profile, diagnosis.memory.as_ref());
    let sample = |SlowSample { index, time, samples }: &SlowSample| {
        let index = index.parse::<i64>().map_or_else(|_| json!(index), Value::from);
        json!({ "index": index, "seconds": *time as f64 / 1e9, "samples": samples })
    };
    json!({
        "name": profile.label.name,
        "rank": profile.label.rank,
        "pid": profile.pid,
        "framework": profile.label.framework,
        "workers": profile.label.workers,
        "passes": profile.passes,
        "batches": profile.batches,
        "loop_seconds": profile.looped,
        "wait_share": profile.wait_share(),
        "worker_seconds": profile.workers,
        "worker_cpu_seconds": profile.worker_cpu,
        "cores": profile.label.cores,
        "slowest_samples": Value::from_iter(profile.slow_samples.iter().map(sample)),
        "limit": diagnosis.limit,
        "worker_growth_bytes": profile.growth.bytes(),
        "growth_cause": memory.map(|finding| finding.cause),
        "growth_attribute": memory.and_then(|finding| finding.attribute.as_ref()),
        "advice": diagnosis.all_advice(),
    })
}
