//! What the watcher knows of a job: the sheets that its processes have posted, added up.
//!
//! Anything here may have come from a program that is broken, so every list has a bound.

mod crew;
mod loader;
mod routes;

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};

use crew::Worker;
pub(super) use crew::{Growth, Work};
use ebbtide_meter::{Claim, Label, Message, Resident, Sheet, now};
pub(super) use loader::Loader;
pub(super) use routes::{Count, Routes};

const MOST_LOADERS: usize = 1024;
/// A worker and the word of whose it is may come in either order, but not this far apart.
const UNMATCHED_NANOS: u64 = 3_600_000_000_000;
const MOST_UNMATCHED: usize = 8192;

/// The loader that has claimed a worker.
struct Owner {
    loader: usize,
    began_at: u64,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub routes: Routes,
    pub loaders: Vec<Loader>,
    pub loaders_left_out: u64,
    /// Both by the worker's pid as its parent knows it.
    claims: HashMap<u32, Owner>,
    unclaimed: HashMap<u32, Worker>,
}

impl Ledger {
    pub(super) fn take(&mut self, message: Message, sender: u32, file: Option<OwnedFd>) {
        let sheet = file.and_then(|file| Sheet::open(file.as_fd()).ok());
        match (message, sheet) {
            (Message::Sheet(Label::Route(route)), Some(sheet)) => {
                self.routes.open(route, sender, sheet);
            }
            (Message::Sheet(Label::Loader(_)), _) if self.loaders.len() >= MOST_LOADERS => {
                self.loaders_left_out += 1;
            }
            (Message::Sheet(Label::Loader(label)), Some(sheet)) => {
                self.loaders.push(Loader::new(label, sender, sheet));
            }
            (Message::Sheet(Label::Worker(pid)), Some(sheet)) => {
                if self.unclaimed.len() < MOST_UNMATCHED {
                    self.unclaimed.insert(pid, Worker { pid: sender, sheet });
                    self.match_up(pid);
                }
            }
            (Message::Workers(Claim { loader, began_at, pids }), _) => {
                let is_it = |known: &Loader| known.pid == sender && known.label.number == loader;
                let Some(loader) = self.loaders.iter().rposition(is_it) else { return };
                for pid in pids.into_iter().take(MOST_UNMATCHED.saturating_sub(self.claims.len())) {
                    self.claims.insert(pid, Owner { loader, began_at });
                    self.match_up(pid);
                }
            }
            (Message::Sheet(_), None) => {}
        }
    }

    fn match_up(&mut self, pid: u32) {
        if self.claims.contains_key(&pid)
            && let Some(worker) = self.unclaimed.remove(&pid)
            && let Some(claim) = self.claims.remove(&pid)
        {
            self.loaders[claim.loader].crews.enlist(claim.began_at, worker);
        }
    }

    /// Closes the sheets of the processes that are not among the `living`.
    pub(super) fn update(&mut self, living: &HashMap<u32, Resident>) {
        let (is_alive, now) = (|pid| living.contains_key(&pid), now());
        self.routes.close_unless(is_alive);
        self.loaders.iter_mut().for_each(|loader| loader.update(is_alive, now));
        self.claims.retain(|_, claim| now.saturating_sub(claim.began_at) < UNMATCHED_NANOS);
        self.unclaimed.retain(|_, worker| is_alive(worker.pid));
    }
}
