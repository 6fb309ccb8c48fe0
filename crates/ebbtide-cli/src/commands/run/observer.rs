//! Follows a job for the watcher, and says what there is to say: as it happens, and at the end.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ebbtide::Size;
use ebbtide::internal::Job;
use ebbtide_meter::route::{Route, are_alike};
use ebbtide_meter::{Resident, cpu_time};

use super::diagnosis::{Diagnosis, diagnose};
use super::ledger::Ledger;
use super::oom::{Kill, OomWatch};
use super::report::{Report, reason};
use super::stock_ray::StockRay;
use super::store_watch::StoreWatch;
use super::summary;
use super::trace::Trace;
use crate::output::say;
use crate::survey::loaders::MOST_ANSWER_BYTES;
use crate::wording::{percent, shown};

const SHORTEST_REST: Duration = Duration::from_millis(20);
const LONGEST_REST: Duration = Duration::from_secs(1);
/// A sheet has room for the spans of this long.
const TRACING_REST: Duration = Duration::from_millis(100);
const REST_PER_WORK: u32 = 250;
/// A container may be killed whole, so the report is also written as the job goes.
const REPORT_INTERVAL: Duration = Duration::from_secs(2);
const MOST_NOTICES: usize = 16;
const MOST_KILLS: usize = 16;
/// Less than this that misses the store is no reason to warn: at the end, and before it.
const NOTABLE_BYTES: [u64; 2] = [1 << 20, 256 << 20];

/// What the user asked for.
pub(super) struct Outputs {
    pub wants_summary: bool,
    pub report: Option<File>,
    pub trace: Option<File>,
}

impl Outputs {
    pub(super) fn files(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.report.iter().chain(&self.trace).map(AsFd::as_fd)
    }
}

pub(super) struct Observer<'a> {
    outputs: &'a Outputs,
    ledger: Ledger,
    /// Those that have sent anything, and were alive at the last look.
    processes: HashSet<u32>,
    notices: Vec<String>,
    oom: OomWatch,
    kills: Vec<Kill>,
    store: Option<StoreWatch>,
    stock_ray: Option<StockRay>,
    trace: Option<Trace>,
    has_cache: bool,
    has_program_warned: bool,
    has_warned: bool,
    next_report_at: Instant,
}

impl<'a> Observer<'a> {
    /// `run` is the name of the watcher.
    pub(super) fn new(outputs: &'a Outputs, job: &Job, run: &str) -> Self {
        let is_reporting = outputs.wants_summary || outputs.report.is_some();
        Self {
            outputs,
            ledger: Ledger::default(),
            processes: HashSet::new(),
            notices: Vec::new(),
            oom: OomWatch::new(),
            kills: Vec::new(),
            store: is_reporting.then(|| StoreWatch::start(job)),
            stock_ray: is_reporting.then(|| StockRay::watch(run)),
            trace: outputs.trace.as_ref().and_then(|file| file.try_clone().ok()).map(Trace::new),
            has_cache: false,
            has_program_warned: false,
            has_warned: false,
            next_report_at: Instant::now(),
        }
    }

    /// Takes a `Message`, or a line from `_ebbtide_hooks.report`.
    pub(super) fn take(&mut self, text: &str, sender: u32, file: Option<OwnedFd>) {
        self.processes.insert(sender);
        self.has_cache |= text == "opened a cache";
        self.has_program_warned |= text == "warned of a fallback";
        if let Some(notice) = text.strip_prefix("notice ").and_then(|rest| rest.lines().next()) {
            let is_new = !self.notices.iter().any(|known| are_alike(known, notice));
            if is_new && self.notices.len() < MOST_NOTICES {
                self.notices.push(notice.into());
            }
        } else if let Ok(message) = serde_json::from_str(text) {
            self.ledger.take(message, sender, file);
        }
    }

    /// The answer to `top`'s question.
    pub(super) fn live_loaders(&self) -> Vec<u8> {
        let mut loaders: Vec<_> = self.ledger.loaders.iter().filter_map(|it| it.live()).collect();
        loop {
            match serde_json::to_vec(&loaders).unwrap_or_default() {
                text if text.len() <= MOST_ANSWER_BYTES => return text,
                _ => loaders.truncate(loaders.len() / 2),
            }
        }
    }

    /// Returns how long to rest until the next.
    pub(super) fn look(&mut self) -> Duration {
        let began = cpu_time();
        self.update();
        self.warn_of_bypasses(NOTABLE_BYTES[1]);
        let took = Duration::from_nanos(cpu_time() - began);
        if self.next_report_at <= Instant::now() {
            self.write_report(&self.report(false));
            self.next_report_at = Instant::now() + REPORT_INTERVAL;
        }
        let rest = self.oom.safe_time().max(took * REST_PER_WORK);
        rest.clamp(SHORTEST_REST, if self.trace.is_some() { TRACING_REST } else { LONGEST_REST })
    }

    pub(super) fn finish(mut self) {
        self.update();
        match self.trace.take().map(Trace::finish) {
            Some(Ok(lost @ 1..)) => {
                let notice =
                    format!("the trace lacks {lost} spans, which came too fast or too late");
                if !self.outputs.wants_summary {
                    say(&notice);
                }
                self.notices.push(notice);
            }
            Some(Err(error)) => say(format_args!("cannot write the trace: {error}")),
            _ => {}
        }
        self.warn_of_bypasses(NOTABLE_BYTES[0]);
        let report = self.report(true);
        self.write_report(&report);
        if let Some(report) = report.filter(|_| self.outputs.wants_summary) {
            say_all(summary::lines(&report));
        }
    }

    fn update(&mut self) {
        let resident = |pid: &u32| Some((*pid, Resident::of(pid)?));
        let living: HashMap<_, _> = self.processes.iter().filter_map(resident).collect();
        self.processes.retain(|pid| living.contains_key(pid));
        if let Some(trace) = &mut self.trace {
            trace.drain(&self.ledger);
        }
        let kill = self.oom.look(&living, &self.ledger);
        self.ledger.update(&living);
        if let Some(kill) = kill.filter(|_| self.kills.len() < MOST_KILLS) {
            say_all(kill.lines());
            if !self.outputs.wants_summary {
                let findings = self.diagnoses().into_iter().filter_map(|it| it.memory);
                say_all(findings.max_by_key(|finding| finding.bytes).map(|it| it.advice));
            }
            self.kills.push(kill);
            self.next_report_at = Instant::now();
        }
    }

    fn warn_of_bypasses(&mut self, least_bytes: u64) {
        let mut routes = self.ledger.routes.totals();
        routes.retain(|(route, _)| *route != Route::Small);
        let all_bytes = routes.iter().fold(0, |sum, (_, count)| count.bytes.saturating_add(sum));
        let missed_bytes = all_bytes.saturating_sub(self.ledger.routes.carried().bytes);
        let Some((main, _)) = routes.iter().find(|(route, _)| *route != Route::Store) else {
            return;
        };
        let is_known =
            self.has_warned || (self.has_program_warned && matches!(main, Route::Fallback(_)));
        if !is_known && missed_bytes >= least_bytes && missed_bytes > all_bytes / 10 {
            self.has_warned = true;
            say_all([format!(
                "warning: {} of this job's bytes ({}) have missed the store, most because {}",
                percent(missed_bytes as f64 / all_bytes as f64),
                Size(missed_bytes),
                reason(main)
            )]);
        }
    }

    fn diagnoses(&self) -> Vec<Diagnosis> {
        diagnose(&self.ledger, |pid| {
            self.store.as_ref().map(|it| it.most_held_by(pid)).unwrap_or_default()
        })
    }

    fn report(&self, has_ended: bool) -> Option<Report<'_>> {
        let store = self.store.as_ref().filter(|_| has_ended || self.outputs.report.is_some())?;
        let mut other_routes = self.ledger.routes.totals();
        other_routes.retain(|(route, count)| *route != Route::Store && count.batches > 0);
        let left_out = Some(self.ledger.loaders_left_out).filter(|count| *count > 0);
        let left_out = left_out.map(|count| format!("{count} more loaders were not measured"));
        let ray = self.stock_ray.as_ref().and_then(StockRay::advice);
        let (stats, mut loaders) = (has_ended.then(|| store.stats()).flatten(), self.diagnoses());
        if !self.has_cache {
            loaders.iter_mut().for_each(Diagnosis::suggest_caching);
        }
        Some(Report {
            has_ended,
            carried: self.ledger.routes.carried(),
            other_routes,
            stats,
            shared_stats: (has_ended && self.has_cache).then(StoreWatch::shared_stats).flatten(),
            notices: self.notices.iter().cloned().chain(left_out).chain(ray).collect(),
            loaders,
            kills: &self.kills,
        })
    }

    fn write_report(&self, report: &Option<Report<'_>>) {
        if let (Some(report), Some(file)) = (report, &self.outputs.report)
            && let Err(error) = report.write(file)
            && report.has_ended
        {
            say(format_args!("cannot write the report: {error}"));
        }
    }
}

fn say_all(lines: impl IntoIterator<Item = String>) {
    lines.into_iter().for_each(|line| say(shown(line)));
}
