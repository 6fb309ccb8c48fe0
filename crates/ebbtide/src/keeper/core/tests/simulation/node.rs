//! The stores of a plan on one clock, and what must hold of them together.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::Tally;
use super::calls::Purpose;
use super::plan::{Move, Plan, Step};
use super::steps::Run;
use crate::Size;
use crate::keeper::Config;
use crate::keeper::core::sim::{Call, Faults, HEADER_BYTES, PAGE, Sim, blank_table};
use crate::keeper::core::{Budget, Millis};
use crate::protocol::{Limit, Quota};
use crate::table::Word;
use crate::units::{KIB, MIB};

/// For every name to expire, and then for the longest retention.
const LONGEST_EBB_MS: Millis = 3_000 + 61_000;

struct Node<'t> {
    runs: Vec<Run<'t>>,
    /// Each is set when another tenant wakes that one.
    bells: Vec<Arc<AtomicBool>>,
    /// The pool and the reserves.
    limit_bytes: Option<u64>,
    faults: Rc<Faults>,
    now: Millis,
}

/// Returns how many calls the kernel got.
pub(super) fn run(plan: &Plan, failing_call: Option<u64>, tally: &Tally) -> u64 {
    let tables: Vec<_> = plan.stores.iter().map(|_| blank_table()).collect();
    let mut node = Node::new(plan, &tables, tally);
    node.faults.nth.set(failing_call);
    for one in &plan.moves {
        node.apply(one);
        node.check();
    }
    node.finish();
    tally.add("runs", 1);
    tally.add("steps", plan.moves.len() as u64);
    for call in Call::ALL {
        tally.add(&format!("failed {call:?}"), node.faults.failures(call));
    }
    node.faults.calls.get()
}

impl<'t> Node<'t> {
    fn new(plan: &Plan, tables: &'t [Vec<Word>], tally: &'t Tally) -> Self {
        let (budget, faults) = (Budget::default(), Rc::<Faults>::default());
        budget.set_pool(plan.pool_bytes.unwrap_or(0));
        let (mut runs, mut bells, mut limit_bytes) = (Vec::new(), Vec::new(), plan.pool_bytes);
        for (store, words) in plan.stores.iter().zip(tables) {
            let config = Config::default().retain(store.retain);
            let config = store.limit_bytes.map(Size).into_iter().fold(config, Config::limit);
            let (mut sim, bell) = (Sim::on(words, config), Arc::<AtomicBool>::default());
            (sim.huge_pages, sim.cgroups) = (store.huge_pages, store.cgroups);
            sim.kernel().capacity_bytes = store.capacity_bytes;
            sim.kernel().faults = faults.clone();
            sim.keeper.admission.clearances.least_bytes = 128 * KIB;
            bells.push(bell.clone());
            if let Some(node_bytes) = &mut limit_bytes {
                let limit_bytes = store.limit_bytes.unwrap_or(16 * MIB);
                let reserve_bytes = limit_bytes / 4 * store.reserve_quarters;
                sim.keeper.become_tenant("tenant", budget.open(move || bell.store(true, SeqCst)));
                sim.keeper.set_terms(Quota { reserve_bytes, limit_bytes }, store.retain);
                // An empty table's first pages are not asked for.
                *node_bytes += reserve_bytes.max(HEADER_BYTES);
            }
            if store.spill_limit_bytes.is_some() {
                sim.keeper.enable_spilling(u64::MAX / 2);
                sim.keeper.set_spill_limit(store.spill_limit_bytes);
            }
            (0..store.members).for_each(|_| _ = sim.join());
            runs.push(Run::new(sim, tally));
        }
        Self { runs, bells, limit_bytes, faults, now: 0 }
    }

    fn apply(&mut self, Move { step, store, choices }: &Move) {
        let store = store.index(self.runs.len());
        let member = self.runs[store].any_member(choices[0]);
        match *step {
            Step::Put { bytes, count } => {
                self.runs[store].ask(member, bytes, count, 0, Purpose::Put);
                self.await_replies(store);
            }
            Step::Hoard { bytes, count } => {
                for _ in 0..count {
                    self.runs[store].ask(member, bytes, 1, 0, Purpose::Hoard);
                    self.await_replies(store);
                }
            }
            Step::Outage(call) => self.faults.outage.set(call),
            Step::Wait(duration_ms) => self.advance(duration_ms, true),
            Step::Stall(duration_ms) => self.advance(duration_ms, false),
            Step::Rest => {
                self.rest();
                self.check_room(store);
            }
            step => _ = self.runs[store].apply(step, member, choices[1], choices[2]),
        }
    }

    fn check(&mut self) {
        self.runs.iter_mut().for_each(Run::check);
        self.check_limit();
    }

    /// P6: together, the tenants keep the node's limit.
    fn check_limit(&self) {
        let used_bytes: u64 = self.runs.iter().map(Run::charged_bytes).sum();
        assert!(self.limit_bytes.is_none_or(|limit| used_bytes <= limit), "the node is overdrawn");
    }

    /// Goes to the next moment at which a keeper wakes, unless that is after `end`.
    fn tick(&mut self, end: Millis, finishes_work: bool) -> bool {
        let next_tick = |(run, bell): (&Run<'_>, &Arc<AtomicBool>)| {
            if bell.load(SeqCst) { 0 } else { run.sim.keeper.next_tick() }
        };
        let due = self.runs.iter().zip(&self.bells).map(next_tick).min().unwrap().max(self.now);
        self.now = due.min(end);
        self.runs.iter_mut().for_each(|run| run.sim.now = self.now);
        if due > end {
            return false;
        }
        for (run, bell) in self.runs.iter_mut().zip(&self.bells) {
            let before = run.activity();
            if finishes_work {
                run.sim.finish_work();
            }
            if bell.swap(false, SeqCst) || run.sim.keeper.next_tick() <= due {
                run.sim.tick();
            }
            run.check_deadlines();
            // Most ticks change nothing that the model could see.
            if run.activity() != before {
                run.check();
            }
        }
        self.check_limit();
        true
    }

    fn advance(&mut self, duration_ms: Millis, finishes_work: bool) {
        let end = self.now + duration_ms;
        while self.tick(end, finishes_work) {}
    }

    fn await_replies(&mut self, store: usize) {
        self.runs[store].check();
        while self.runs[store].is_waiting() {
            self.tick(Millis::MAX, true);
        }
    }

    fn without_faults(&mut self, check: impl FnOnce(&mut Self)) {
        self.faults.are_suspended.set(true);
        check(self);
        self.faults.are_suspended.set(false);
    }

    /// Ends all that is half done, after which the books must balance.
    fn rest(&mut self) {
        self.faults.outage.set(None);
        while self.runs.iter_mut().any(|run| run.accept_all() || run.is_waiting()) {
            self.tick(Millis::MAX, true);
            self.check();
        }
        self.advance(2_000, true);
        self.without_faults(|node| node.runs.iter_mut().for_each(Run::check_balance));
    }

    /// P1 and P6: a store at rest grants what fits, whatever it or the others have kept warm or cached.
    fn check_room(&mut self, store: usize) {
        self.without_faults(|node| {
            let run = &node.runs[store];
            let bytes = run.assured_bytes().min(4 * MIB).saturating_sub(128 * KIB) / PAGE * PAGE;
            let member = run.sim.keeper.memory.host.present.first().copied();
            let Some(member) = member.filter(|_| bytes > 0) else { return };
            let mut shortage = || {
                node.runs[store].last_shortage = None;
                node.runs[store].ask(member, bytes, 1, 0, Purpose::Put);
                node.await_replies(store);
                node.runs[store].last_shortage
            };
            // With several cgroups, a punch counts as room only once the headroom is read again.
            let limit = match shortage().map(|shortage| shortage.limit) {
                Some(Limit::Headroom) => shortage().map(|shortage| shortage.limit),
                limit => limit,
            };
            assert!(
                matches!(limit, None | Some(Limit::Objects { .. })),
                "{bytes} bytes would fit under {limit:?}"
            );
        });
    }

    /// P3, and then P4.
    fn finish(&mut self) {
        self.rest();
        self.runs.iter_mut().for_each(Run::unpin_all);
        self.ebb();
        self.runs.iter_mut().for_each(Run::abandon);
        self.ebb();
    }

    fn ebb(&mut self) {
        let deadline = self.now + LONGEST_EBB_MS;
        self.check();
        while let Some(surplus) = self.runs.iter().find_map(Run::surplus) {
            assert!(self.now < deadline, "{surplus} never goes back");
            self.advance(500, true);
            self.check();
        }
        self.rest();
    }
}
