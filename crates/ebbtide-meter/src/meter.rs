//! Timing the loop that reads a loader, and whoever makes its batches.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::figures::Figure::{self, *};
use crate::growth::Growth;
use crate::post::{Claim, Label, LoaderLabel, Message, TRACE_VARIABLE, new_sheet, send};
use crate::sheet::{Sheet, SlowSample};
use crate::spans::{Activity, Span};
use crate::traffic::carried_bytes;
use crate::usage::{Threads, cores, cpu_time, now, own_queued_time};

const MILLISECOND: u64 = 1_000_000;
/// The kernel's figures are read no more often than this, and take a thousandth of the time.
const CHECKUP_NANOS: u64 = 100 * MILLISECOND;
const LONGEST_REST_NANOS: u64 = 500 * MILLISECOND;
const REST_PER_CHECKUP: u64 = 1000;
/// At the ends of a pass, a checkup comes this many times sooner.
const EDGE_HASTE: u64 = 4;
/// Timing samples one by one would add about 1% to those that are quicker than this on average.
const QUICK_SAMPLE_NANOS: u64 = 200_000;
/// These are timed one by one in any case, which takes about a millisecond.
const FIRST_SAMPLES: u64 = 1024;
const FIRST_SUSPICION_BYTES: u64 = 16 << 20;

/// A step this many times the usual, with this many batches of other loaders, is their loop.
const INTERLUDE: u64 = 8;
/// From this many times the usual, a batch is an outlier.
const OUTLIER: u64 = 3;

/// By all the loaders of this process.
static BATCHES_TAKEN: AtomicU64 = AtomicU64::new(0);

enum Role {
    Loader { number: u32 },
    Worker { threads: Threads, sending_thread: u32 },
}

/// The kernel's totals at one moment.
#[derive(Clone, Copy, Default)]
struct Checkup {
    at: u64,
    cpu_time: u64,
    queued_time: u64,
}

/// Writes one loader's sheet, or one worker's. A loader with no workers does the work of both.
pub struct Meter {
    sheet: Sheet,
    role: Role,
    is_traced: bool,
    growth: Growth,
    checkup: Checkup,
    checkup_rest: u64,
    last_checkup_took: u64,
    /// From this much growth, the data set should be searched for its cause.
    suspicion_bytes: u64,
    is_suspicious: bool,
    pass_began_at: u64,
    /// When the program took its last batch. `None` before the first of a pass, and after its end.
    step_began_at: Option<u64>,
    /// `BATCHES_TAKEN` at that moment.
    taken_before_step: u64,
    load_began_at: u64,
    collate_began_at: Option<u64>,
    last_batch_time: u64,
    slow_sample_time: u64,
    sent: u64,
}

impl Meter {
    /// `None` if there is no watcher. Fills in the label's cores.
    pub fn for_loader(mut label: LoaderLabel) -> Option<Self> {
        (label.cores, label.core_set) = cores();
        let role = Role::Loader { number: label.number };
        Some(Self::new(new_sheet(Label::Loader(label))?, role, false))
    }

    /// For a worker that is about to load its first batch.
    pub fn for_worker(is_forked: bool) -> Option<Self> {
        let sheet = new_sheet(Label::Worker(std::process::id()))?;
        let role = Role::Worker { threads: Threads::default(), sending_thread: 0 };
        let mut meter = Self::new(sheet, role, is_forked);
        meter.check_up(false, false);
        Some(meter)
    }

    fn new(sheet: Sheet, role: Role, is_forked: bool) -> Self {
        sheet.set(FirstAt, now());
        Self {
            sheet,
            role,
            is_traced: std::env::var_os(TRACE_VARIABLE).is_some(),
            growth: Growth::new(is_forked),
            checkup: Checkup::default(),
            checkup_rest: 0,
            last_checkup_took: 0,
            suspicion_bytes: FIRST_SUSPICION_BYTES,
            is_suspicious: false,
            pass_began_at: 0,
            step_began_at: None,
            taken_before_step: 0,
            load_began_at: 0,
            collate_began_at: None,
            last_batch_time: 0,
            slow_sample_time: 0,
            sent: 0,
        }
    }

    /// The program asks for an iterator. `end_wait` with `Start` follows.
    pub fn begin_pass(&mut self) {
        if self.is_edge_checkup_due(now()) {
            self.check_up(false, false);
        }
        self.sheet.add(Passes, 1);
        self.step_began_at = None;
        self.pass_began_at = self.begin_wait();
    }

    /// Tells the watcher whose these workers are.
    pub fn claim(&self, pids: &[u32]) {
        let Role::Loader { number: loader } = self.role else { return };
        for pids in pids.chunks(128) {
            let began_at = self.pass_began_at;
            let _ = send(&Message::Workers(Claim { loader, began_at, pids: pids.into() }), &[]);
        }
    }

    /// The program asks for a batch. Returns the moment.
    pub fn begin_wait(&mut self) -> u64 {
        let now = now();
        if let Some(mut from) = self.step_began_at {
            let batch = self.sheet.get(Batches).saturating_sub(1);
            // As for an iterator that is kept from one validation to the next.
            if BATCHES_TAKEN.load(Relaxed) - self.taken_before_step >= INTERLUDE
                && batch > 0
                && now.saturating_sub(from) / INTERLUDE > self.usual_step_time()
            {
                from = now - self.usual_step_time();
            }
            self.spend(LoopTime, Span { activity: Activity::Step, batch, from, to: now });
        }
        self.sheet.set(WaitingSince, now);
        now
    }

    /// Begins the wait for the workers of a pass that was left unfinished, if it was.
    pub fn begin_abandoning(&mut self) -> bool {
        let is_waiting = self.sheet.get(WaitingSince) != 0;
        let Some(from) = self.step_began_at.filter(|_| !is_waiting) else { return false };
        // The iterator may have lain about since, so the last step counts as a usual one.
        self.step_began_at = Some(from.max(now().saturating_sub(self.usual_step_time())));
        self.begin_wait();
        true
    }

    fn usual_step_time(&self) -> u64 {
        let steps_time = self.sheet.get(LoopTime).saturating_sub(self.sheet.get(WaitTime));
        steps_time / self.sheet.get(Batches).saturating_sub(1).max(1)
    }

    /// `activity` is `Start` for an iterator, `Wait` for a batch, and `Stop` for anything else.
    pub fn end_wait(&mut self, activity: Activity) {
        let (from, to) = (self.sheet.get(WaitingSince), now());
        self.sheet.set(WaitingSince, 0);
        // Zero if two threads waited at once, and the other has counted it.
        let from = if from == 0 { to } else { from.min(to) };
        let batch = self.sheet.get(Batches);
        self.sheet.add(LoopTime, to - from);
        self.spend(WaitTime, Span { activity, batch, from, to });
        self.sheet.set(LastAt, to);
        if activity != Activity::Wait || self.step_began_at.is_none() {
            self.sheet.add(EdgeTime, to - from);
        }
        self.step_began_at = (activity == Activity::Wait).then_some(to);
        if activity == Activity::Wait {
            self.taken_before_step = BATCHES_TAKEN.fetch_add(1, Relaxed) + 1;
            self.count_batch(to);
        } else if activity == Activity::Stop && self.is_edge_checkup_due(to) {
            self.check_up(true, false);
        }
    }

    /// Returns whether the samples are worth timing one by one.
    pub fn begin_load(&mut self) -> bool {
        (self.load_began_at, self.collate_began_at) = (now(), None);
        let samples = self.sheet.get(Samples);
        samples < FIRST_SAMPLES
            || self.sheet.get(LoadTime) >= samples.saturating_mul(QUICK_SAMPLE_NANOS)
    }

    /// Within a load.
    pub fn begin_collate(&mut self) {
        self.collate_began_at = Some(now());
    }

    /// Returns the time that the samples took, without collating.
    pub fn end_load(&mut self, samples: u64) -> u64 {
        let (from, to, batch) = (self.load_began_at, now(), self.sheet.get(Batches));
        let loaded_at = self.collate_began_at.take().unwrap_or(to).max(from);
        self.compare_batch(batch, to - from);
        self.spend(LoadTime, Span { activity: Activity::Load, batch, from, to: loaded_at });
        if loaded_at < to {
            let activity = Activity::Collate;
            self.spend(CollateTime, Span { activity, batch, from: loaded_at, to });
        }
        self.sheet.add(Samples, samples);
        if matches!(self.role, Role::Worker { .. }) {
            self.count_batch(to);
        }
        loaded_at - from
    }

    /// With the `earlier` ones, whose time alone has been counted so far.
    fn compare_batch(&mut self, earlier: u64, time: u64) {
        let last = std::mem::replace(&mut self.last_batch_time, time);
        let earlier_time = self.sheet.get(LoadTime) + self.sheet.get(CollateTime);
        let Some(mean) = earlier_time.checked_div(earlier) else { return };
        self.sheet.set(SlowestBatchTime, time.max(self.sheet.get(SlowestBatchTime)));
        // A slow first batch raises the mean, and an outlier may follow another.
        if time / OUTLIER >= mean.min(last) {
            self.sheet.add(OutlierTime, time);
        }
    }

    /// For collating that other threads did, and that was counted as loading.
    pub fn move_to_collating(&mut self, time: u64) {
        let time = time.min(self.sheet.get(LoadTime));
        self.sheet.set(LoadTime, self.sheet.get(LoadTime) - time);
        self.sheet.add(CollateTime, time);
    }

    /// For the queue's own thread.
    pub fn end_send(&mut self, from: u64) {
        if let Role::Worker { sending_thread: thread @ 0, .. } = &mut self.role {
            *thread = rustix::thread::gettid().as_raw_pid().unsigned_abs();
        }
        self.spend(SendTime, Span { activity: Activity::Send, batch: self.sent, from, to: now() });
        self.sent += 1;
        carried_bytes().inspect(|bytes| self.sheet.set(Bytes, *bytes));
    }

    /// Whether `samples` that took `time` together are among the slowest.
    pub fn is_slow(&self, time: u64) -> bool {
        time > self.slow_sample_time
    }

    /// For samples that [`Self::is_slow`] has accepted.
    pub fn note_slow(&mut self, index: String, time: u64, samples: u64) {
        self.slow_sample_time = self.sheet.note_slow(&SlowSample { index, time, samples });
    }

    /// Whether memory has grown enough for `note_suspect` to be called again. Says so once.
    pub fn take_suspicion(&mut self) -> bool {
        std::mem::take(&mut self.is_suspicious)
    }

    /// Names the attribute of the data set that may explain the growth.
    pub fn note_suspect(&self, attribute: &str, bytes: u64) {
        self.sheet.set_suspect(attribute);
        self.sheet.set(SuspectBytes, bytes);
    }

    /// A worker is exiting of its own accord.
    pub fn close(&mut self) {
        self.check_up(true, true);
        self.sheet.set(IsClosed, 1);
    }

    fn spend(&self, figure: Figure, span: Span) {
        self.sheet.add(figure, span.to.saturating_sub(span.from));
        if self.is_traced {
            self.sheet.push_span(&span);
        }
    }

    fn is_edge_checkup_due(&self, now: u64) -> bool {
        now >= self.checkup.at + self.checkup_rest / EDGE_HASTE
    }

    fn count_batch(&mut self, now: u64) {
        self.sheet.add(Batches, 1);
        if now >= self.checkup.at + self.checkup_rest || Growth::is_due(self.sheet.get(Batches)) {
            self.check_up(true, false);
        }
    }

    /// What was used since the last checkup is left out unless it `is_counted`.
    fn check_up(&mut self, is_counted: bool, is_last: bool) {
        let (at, cpu_time) = (now(), cpu_time());
        let queued_time = match &mut self.role {
            Role::Loader { .. } => own_queued_time(),
            Role::Worker { threads, sending_thread } => {
                threads.update();
                self.sheet.set(BusyThreads, threads.busy_count(*sending_thread));
                threads.queued_time()
            }
        };
        let checkup = Checkup { at, cpu_time, queued_time };
        let last = std::mem::replace(&mut self.checkup, checkup);
        if is_counted {
            self.sheet.add(ObservedTime, at - last.at);
            self.sheet.add(CpuTime, cpu_time.saturating_sub(last.cpu_time));
            self.sheet.add(QueuedTime, queued_time.saturating_sub(last.queued_time));
        }
        let grown_bytes = self.growth.update(&self.sheet, is_last);
        if grown_bytes >= self.suspicion_bytes {
            (self.is_suspicious, self.suspicion_bytes) = (true, grown_bytes + grown_bytes / 2);
        }
        // The quicker of two, since one may have waited for a core, or taken a costly look.
        let took = now() - at;
        let usual = took.min(std::mem::replace(&mut self.last_checkup_took, took));
        self.checkup_rest = (usual * REST_PER_CHECKUP).clamp(CHECKUP_NANOS, LONGEST_REST_NANOS);
    }
}
