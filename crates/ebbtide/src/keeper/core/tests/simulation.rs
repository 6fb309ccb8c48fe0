//! Tenants under one budget, whose members keep the rules but are slow or die at any point, on a
//! kernel whose calls fail. Every step is checked against a model.
//!
//! - After every step, each live object and pinned block has its own bytes, each byte of the arena
//!   has one place in the books, no limit is exceeded, and no id repeats.
//! - A death is noticed within 1 s, and each request gets one reply.
//! - At rest, the statistics are the model's and the kernel's, and a request that fits in the
//!   tenant's reserve is granted.
//! - At the end only the pages of live objects stay, and none once all members have died.
//!
//! Members act between the keeper's steps, never during one. `table::model` covers those races.

mod caching;
mod calls;
mod invariants;
mod model;
mod node;
mod plan;
mod steps;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::seeds;
use super::sim::Call;

/// How often each thing has happened, which shows that a run reached it.
#[derive(Debug, Default)]
struct Tally(RefCell<BTreeMap<String, u64>>);

impl Tally {
    fn add(&self, what: &str, count: u64) {
        let mut counts = self.0.borrow_mut();
        match counts.get_mut(what) {
            Some(total) => *total += count,
            None => _ = counts.insert(what.into(), count),
        }
    }

    /// The usual seeds must reach everything, or they prove less than they seem to.
    fn report(self, failed: &[Call], expected: &[&str]) {
        let counts = self.0.into_inner();
        println!("{counts:#?}");
        let failures = Vec::from_iter(failed.iter().map(|call| format!("failed {call:?}")));
        for what in failures.iter().map(String::as_str).chain(expected.iter().copied()) {
            let is_reached = counts.get(what).is_some_and(|count| *count > 0);
            assert!(is_reached || seeds::chosen().is_some(), "no seed reaches {what:?}");
        }
    }
}

#[test]
fn the_keepers_agree_with_the_model() {
    let tally = Tally::default();
    seeds::check(400, &plan::long(), |plan| _ = node::run(&plan, None, &tally));
    let failed = [Call::Presence, Call::PunchArena, Call::PunchTable, Call::Write, Call::Read];
    tally.report(
        &failed,
        &[
            "deaths",
            "chunks",
            "chunks given back",
            "pins",
            "restores",
            "peeks",
            "short of Pool",
            "short of Headroom",
        ],
    );
}

#[test]
fn any_one_call_may_fail() {
    let tally = Tally::default();
    seeds::check(8, &plan::short(), |plan| {
        for nth in 0..node::run(&plan, None, &tally) {
            let outcome = catch_unwind(AssertUnwindSafe(|| node::run(&plan, Some(nth), &tally)));
            if let Err(panic) = outcome {
                let why = panic.downcast_ref::<String>().map_or("see above", String::as_str);
                panic!("when call {nth} fails: {why}");
            }
        }
    });
    tally.report(&Call::ALL, &["deaths", "restores"]);
}
