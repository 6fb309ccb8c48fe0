//! Tests that follow from a seed, so that they never fail by chance and a failure can be replayed.

use std::ops::Range;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

/// One seed, or a range such as `0..100000`.
const VARIABLE: &str = "EBBTIDE_SEEDS";
const SHRINKING_MS: u32 = 20_000;

/// The seeds that were asked for instead of the usual ones.
pub(super) fn chosen() -> Option<Range<u64>> {
    let text = std::env::var(VARIABLE).ok()?;
    let number = |part: &str| {
        part.parse().unwrap_or_else(|_| panic!("{VARIABLE} must be like 17 or 0..1000: {text:?}"))
    };
    Some(match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    })
}

/// Runs `test` on the plan of each seed. A failure shows its seed, and the least plan that fails.
pub(super) fn check<S: Strategy>(usual_count: u64, plans: &S, test: impl Fn(S::Value)) {
    for seed in chosen().unwrap_or(0..usual_count) {
        let mut runner = TestRunner::new(ProptestConfig {
            cases: 1,
            rng_seed: RngSeed::Fixed(seed),
            failure_persistence: None,
            max_shrink_iters: u32::MAX - 1,
            max_shrink_time: SHRINKING_MS,
            ..Default::default()
        });
        let passed = runner.run(plans, |plan| {
            test(plan);
            Ok(())
        });
        if let Err(failure) = passed {
            let thread = std::thread::current();
            let name = thread.name().unwrap_or_default();
            panic!(
                "{failure}\nReplay it with: {VARIABLE}={seed} cargo test -p ebbtide --lib {name}"
            );
        }
    }
}
