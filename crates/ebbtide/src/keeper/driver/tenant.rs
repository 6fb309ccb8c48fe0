//! One tenant of a node: a store of its own, kept by a thread of its own. Whatever its members
//! do to that thread, the other tenants' threads go on.

use std::os::fd::{AsFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use super::event_loop::{Lifetime, keep_in};
use super::host::Files;
use super::lease::{Lease, Terms};
use crate::Result;
use crate::error::Context;
use crate::keeper::Config;
use crate::keeper::core::Budget;

/// Before a store that has failed is replaced, so that a lasting fault does not make it spin.
const RESTART_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(10);

/// What a tenant's thread needs besides its lease.
pub(super) struct Premises {
    pub listener: Arc<OwnedFd>,
    pub config: Config,
}

/// Dropping it ends the store.
pub(super) struct Tenant {
    lease: Arc<Lease>,
    begin: mpsc::Sender<()>,
    ended: mpsc::Receiver<()>,
}

impl Tenant {
    /// Does all that can fail. Nobody is served until the first terms are set.
    pub(super) fn prepare(
        name: &str,
        budget: &Budget,
        started: Instant,
        premises: Premises,
    ) -> Result<Self> {
        let lease = Arc::new(Lease::new(name, budget, started)?);
        let files = Files::create(&premises.config)?;
        let ((begin, until_begun), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let theirs = lease.clone();
        let work = move || {
            let _running = running;
            if until_begun.recv().is_ok() {
                drop(until_begun);
                serve(&theirs, &premises, files);
            }
        };
        std::thread::Builder::new().name("tenant".into()).spawn(work).context("start a thread")?;
        Ok(Self { lease, begin, ended })
    }

    pub(super) fn set_terms(&self, terms: Terms) {
        self.lease.set_terms(Some(terms));
        let _ = self.begin.send(());
    }

    pub(super) fn end(&self) {
        self.lease.set_terms(None);
    }

    /// A tenant can keep its own thread busy, and must not hold up the node.
    pub(super) fn await_end(&self, deadline: Instant) {
        let _ = self.ended.recv_timeout(deadline.saturating_duration_since(Instant::now()));
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.end();
    }
}

/// Keeps a store, and a new one whenever that ends before the lease does.
fn serve(lease: &Lease, premises: &Premises, first: Files) {
    let Premises { listener, config } = premises;
    let (mut first, mut pause) = (Some(first), RESTART_PAUSE);
    while lease.terms().is_some() {
        let began = Instant::now();
        let keep = || {
            let files = first.take().map_or_else(|| Files::create(config), Ok)?;
            keep_in(files, listener.as_fd(), config, None, Lifetime::Tenant(lease))
        };
        let why = match catch_unwind(AssertUnwindSafe(keep)) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "its keeper failed".into(),
        };
        tracing::error!("tenant {} is disconnected, and starts again empty: {why}", lease.name);
        pause = if began.elapsed() > pause { RESTART_PAUSE } else { 2 * pause };
        pause = pause.min(LONGEST_RESTART_PAUSE);
        std::thread::sleep(pause);
    }
}
