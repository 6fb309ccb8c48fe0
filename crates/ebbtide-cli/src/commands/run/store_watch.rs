//! Follows the job's store for the summary. What a trainer held has usually gone by its end.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use ebbtide::Stats;
use ebbtide::internal::{
    Address, Deadline, Job, Reports, Session, observe_inventory, observe_stats, open_session,
};

use super::diagnosis::Holding;
use crate::survey::promptly;

const INTERVAL: Duration = Duration::from_millis(200);
const REST_PER_WORK: u32 = 500;
const LONGEST_REST: Duration = Duration::from_secs(10);
const MOST_HOLDERS: usize = 4096;
/// Less than this is of no interest to a diagnosis.
const LEAST_HELD_BYTES: u64 = 1 << 20;
/// The program's exit waits for the summary.
const LAST_ANSWER_WITHIN: Duration = Duration::from_millis(500);

pub(super) struct StoreWatch {
    /// Keeps a private store from ending with the program. A shared one's figures are not the job's.
    own: Option<Arc<Session>>,
    /// The most that each member was seen to hold.
    peaks: Arc<Mutex<HashMap<u32, Holding>>>,
}

impl StoreWatch {
    pub(super) fn start(job: &Job) -> Self {
        let served = Job::chosen_address();
        let join = || open_session(&job.address(), job.clone(), Deadline::after(Duration::ZERO));
        let own = served.is_none().then(join).and_then(Result::ok);
        let (address, peaks) = (served.unwrap_or_else(|| job.address()), Arc::default());
        let shared = Arc::clone(&peaks);
        // A thread, so that a keeper that is stopped holds nothing else up.
        let _ = std::thread::Builder::new().spawn(move || follow(&address, &shared));
        Self { own, peaks }
    }

    pub(super) fn most_held_by(&self, pid: u32) -> Holding {
        let peaks = self.peaks.lock().unwrap_or_else(PoisonError::into_inner);
        peaks.get(&pid).copied().unwrap_or_default()
    }

    /// `None` for a shared store, and for one that does not answer.
    pub(super) fn stats(&self) -> Option<Stats> {
        let own = self.own.as_ref()?;
        ask_last(|deadline| Reports(own).stats(deadline))
    }

    /// Those of all the jobs in a shared store.
    pub(super) fn shared_stats() -> Option<Stats> {
        let address = Job::chosen_address()?;
        ask_last(|deadline| observe_stats(&address, deadline))
    }
}

fn ask_last(ask: impl FnOnce(Deadline<'_>) -> ebbtide::Result<Stats>) -> Option<Stats> {
    let began = Instant::now();
    let is_late = || began.elapsed() > LAST_ANSWER_WITHIN;
    ask(Deadline::new(None, &is_late)).ok()
}

fn follow(address: &Address, peaks: &Mutex<HashMap<u32, Holding>>) {
    let mut last_took = Duration::ZERO;
    loop {
        let (began, at) = (Instant::now(), ebbtide_meter::now());
        let inventory = promptly(|deadline| observe_inventory(address, 0, deadline));
        let mut peaks = peaks.lock().unwrap_or_else(PoisonError::into_inner);
        for member in inventory.iter().flat_map(|inventory| &inventory.members) {
            if member.bytes >= LEAST_HELD_BYTES {
                let peak = peaks.entry(member.pid).or_default();
                if member.bytes > peak.bytes {
                    *peak = Holding { bytes: member.bytes, at };
                }
            }
        }
        if peaks.len() > MOST_HOLDERS {
            let least = peaks.values().map(|peak| peak.bytes).min().unwrap_or(0);
            peaks.retain(|_, peak| peak.bytes > least);
        }
        drop(peaks);
        // The quicker of two, since a turn also takes long when it has to wait for a core.
        let took = began.elapsed();
        let usual = took.min(std::mem::replace(&mut last_took, took));
        std::thread::sleep((usual * REST_PER_WORK).clamp(INTERVAL, LONGEST_REST));
    }
}
