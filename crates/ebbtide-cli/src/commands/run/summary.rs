//! The lines that end `run --summary`.

use std::sync::Arc;
use std::time::Duration;

use ebbtide::Size;
use ebbtide::internal::{Deadline, Job, Reports, Session, open_session};

use super::stock_ray::StockRay;
use crate::output::say;
use crate::wording::shown;

/// The pid of the program, whose Python then reports each batch.
pub(crate) const SUMMARY_VARIABLE: &str = "EBBTIDE_SUMMARY";
const MAX_REASONS: usize = 8;

#[derive(Default)]
pub(crate) struct Summary {
    /// `None` on a shared store, whose figures are not the job's alone.
    job: Option<Job>,
    store: Option<Arc<Session>>,
    stock_ray: Option<StockRay>,
    batches: u64,
    bytes: u64,
    fallbacks: Vec<Fallback>,
}

struct Fallback {
    reason: String,
    batches: u64,
}

impl Summary {
    pub(crate) fn new(job: Option<Job>) -> Self {
        Self { job, ..Self::default() }
    }

    pub(crate) fn keeping_store_open(self) -> Self {
        let join =
            |job: Job| open_session(&job.address(), job, Deadline::after(Duration::ZERO)).ok();
        Self { store: self.job.clone().and_then(join), ..self }
    }

    pub(crate) fn watching_ray(self, run: &str) -> Self {
        Self { stock_ray: Some(StockRay::watch(run)), ..self }
    }

    /// Takes `carried BYTES` and `fallback BATCHES REASON`, and ignores all else.
    pub(crate) fn add(&mut self, report: &str) {
        let mut words = report.splitn(3, ' ');
        match (words.next(), words.next().and_then(|count| count.parse().ok()), words.next()) {
            (Some("carried"), Some(bytes), None) => {
                self.batches += 1;
                self.bytes = self.bytes.saturating_add(bytes);
            }
            (Some("fallback"), Some(batches), Some(reason)) => self.add_fallback(batches, reason),
            _ => {}
        }
    }

    fn add_fallback(&mut self, batches: u64, reason: &str) {
        let reason = reason.lines().next().unwrap_or_default();
        // Reasons that differ only in their figures are one, and the first stands for all.
        let wording = |text: &str| {
            let text = text.replace(|c: char| c.is_ascii_digit() || c == '.', "");
            text.split(' ').filter(|word| !word.ends_with('B')).collect::<String>()
        };
        let room = self.fallbacks.len() < MAX_REASONS;
        match self.fallbacks.iter_mut().find(|known| wording(&known.reason) == wording(reason)) {
            Some(known) => known.batches = known.batches.saturating_add(batches),
            None if room => self.fallbacks.push(Fallback { reason: reason.into(), batches }),
            None => {}
        }
    }

    pub(crate) fn print(&self) {
        say(format_args!("carried {}, {}", batches_text(self.batches), Size(self.bytes)));
        let deadline = Deadline::after(Duration::ZERO);
        if let Some(stats) =
            self.store.as_ref().and_then(|store| Reports(store).stats(deadline).ok())
        {
            let cold_share = stats.cold_granted_bytes as f64 / self.bytes.max(1) as f64;
            let warm_percent = (100.0 * (1.0 - cold_share)).max(0.0).floor();
            let peak = Size(stats.peak_bytes);
            say(format_args!("peak memory {peak}; {warm_percent}% served warm"));
        }
        if let Some(advice) = self.stock_ray.as_ref().and_then(StockRay::advice) {
            say(format_args!("{advice}"));
        }
        for Fallback { reason, batches } in &self.fallbacks {
            let reason = shown(reason);
            match batches {
                0 => say(format_args!("fallback: {reason}")),
                _ => say(format_args!("{} took the pipe: {reason}", batches_text(*batches))),
            }
        }
    }
}

fn batches_text(count: u64) -> String {
    format!("{count} batch{}", if count == 1 { "" } else { "es" })
}
