//! The cases that need more cores, or a quieter machine, than `tests/diagnosis` can count on.

use super::*;

/// 100 s of a loop on 16 cores, with workers that compute for all of it.
fn computing(workers: u32, wait_share: f64) -> Profile {
    let mut loader = Profile { passes: 1, starts: 1, batches: 1000, ..Profile::default() };
    (loader.label.workers, loader.label.cores, loader.period) = (workers, 16.0, (1, 100));
    (loader.looped, loader.waited) = (100.0, 100.0 * wait_share);
    loader.workers.loading = 100.0 * f64::from(workers);
    loader.worker_cpu = loader.workers.loading.min(1500.0);
    loader.worker_queued = loader.workers.loading - loader.worker_cpu;
    (loader.trainer_cores, loader.busy_threads) = (1.0 - wait_share, 1);
    loader
}

fn ranks(loaders: impl IntoIterator<Item = Profile>) -> Vec<Profile> {
    let place = |(mut loader, rank): (Profile, u32)| {
        (loader.pid, loader.label.rank) = (rank + 1, rank);
        loader
    };
    loaders.into_iter().zip(0..).map(place).collect()
}

#[track_caller]
fn expect(loaders: &[Profile], limit: Limit, words: &str) {
    let advice = advise(&loaders[0], loaders);
    assert!(advice.0 == limit && advice.1.contains(words), "{advice:?}");
}

#[test]
fn more_workers_are_as_many_as_it_takes_and_no_more_than_fit() {
    expect(&[computing(2, 0.5)], Limit::TooFewWorkers, "num_workers=4.");
    expect(&[computing(4, 0.9)], Limit::TooFewWorkers, "num_workers=16.");
}

#[test]
fn ranks_share_the_cores_unless_each_has_its_own() {
    let mut four = ranks(vec![computing(4, 0.9); 4]);
    expect(&four, Limit::Cores, "used up");
    four.iter_mut().for_each(|rank| rank.label.core_set = rank.pid.into());
    expect(&four, Limit::TooFewWorkers, "more workers");
}

#[test]
fn a_job_that_came_later_is_no_peer() {
    let mut two = ranks([computing(8, 0.5), computing(8, 0.0)]);
    two[1].period = (200, 300);
    expect(&two, Limit::TooFewWorkers, "more workers");
}

#[test]
fn far_more_workers_than_cores_are_too_many() {
    expect(&[computing(64, 0.9)], Limit::TooManyWorkers, "num_workers=16.");
    expect(&[computing(16, 0.9)], Limit::Cores, "cheaper");
}

#[test]
fn a_trainer_that_never_waits_may_be_starved() {
    let mut loader = computing(64, 0.01);
    expect(&[loader.clone()], Limit::None, "not your limit");
    loader.trainer_queued = 0.6;
    expect(&[loader], Limit::TooManyWorkers, "starve the trainer");
}

#[test]
fn workers_that_are_throttled_do_not_wait_for_storage() {
    let mut loader = computing(2, 0.9);
    (loader.label.cores, loader.worker_cpu) = (0.5, 45.0);
    let limit = advise(&loader, &[]).0;
    assert!(matches!(limit, Limit::Cores | Limit::TooManyWorkers), "{limit:?}");
}

#[test]
fn threads_that_sleep_are_not_too_many() {
    let mut loader = computing(8, 0.5);
    (loader.busy_threads, loader.worker_cpu) = (16, 80.0);
    expect(&[loader], Limit::Storage, "storage");
}

#[test]
fn one_slow_start_is_no_reason_to_change_anything() {
    let mut loader = computing(2, 0.4);
    loader.waited_at_edges = 39.0;
    expect(&[loader], Limit::None, "once it is going");
}

#[test]
fn slow_batches_are_blamed_if_together_they_explain_the_wait() {
    let mut loader = computing(2, 0.5);
    (loader.workers.loading, loader.workers.idle, loader.worker_cpu) = (60.0, 140.0, 60.0);
    (loader.batch_time, loader.slowest_batch_time, loader.outlier_time) = (0.06, 2.0, 2.0);
    expect(&[loader.clone()], Limit::Receiving, "sampler");
    (loader.slowest_batch_time, loader.outlier_time) = (0.4, 50.0);
    expect(&[loader], Limit::UnevenSamples, "slowest samples");
}

#[test]
fn what_is_not_known_is_not_guessed() {
    expect(&[Profile { batches: 2, ..computing(2, 0.9) }], Limit::Unknown, "too few");
    expect(&[Profile { starts: 0, ..computing(2, 0.9) }], Limit::Unknown, "no figures");
}
