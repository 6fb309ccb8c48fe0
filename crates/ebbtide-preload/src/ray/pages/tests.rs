use proptest::prelude::*;

use super::*;

const MIB: u64 = 1 << 20;

fn pages(capacity_bytes: u64, fixed_ms: Option<Millis>) -> Pages {
    Pages::new(capacity_bytes + 8, Retention::new(fixed_ms))
}

/// Gives the bytes that had to be backed.
fn put(pages: &mut Pages, object: &Extent, now: Millis) -> u64 {
    let holes = pages.add(object, now, |_| false).unwrap();
    holes.iter().for_each(|hole| pages.note_backed(hole.clone(), now));
    holes.iter().map(size).sum()
}

fn sweep(pages: &mut Pages, now: Millis, is_short: bool) {
    for (mut due, used_at) in pages.expired(now, is_short) {
        while pages.begin_punch(&mut due, used_at).is_some() {
            pages.end_punch();
        }
    }
}

#[test]
fn a_burst_goes_back_and_one_that_recurs_stays_warm() {
    let (mut pages, object) = (pages(256 * MIB, None), 64..100 * MIB);
    let backed = [0, 10_000, 20_000, 30_000].map(|now| {
        let bytes = put(&mut pages, &object, now);
        assert!(pages.remove(&object, now));
        (now..now + 10_000).step_by(250).for_each(|now| sweep(&mut pages, now, false));
        bytes
    });
    assert_eq!(backed, [0, 100 * MIB, 0, 0]);
    sweep(&mut pages, 90_000, false);
    assert_eq!(pages.returned_bytes(), 100 * MIB);
}

#[test]
fn new_pages_are_backed_only_if_the_whole_store_would_not_fit() {
    for (room_bytes, backed_bytes) in [(257 * MIB, 100 * MIB), (255 * MIB, 150 * MIB)] {
        let (mut pages, first) = (pages(256 * MIB, Some(0)), 64..100 * MIB);
        put(&mut pages, &first, 0);
        pages.remove(&first, 0);
        sweep(&mut pages, 0, false);
        let holes = pages.add(&(64..150 * MIB), 0, |bytes| bytes <= room_bytes).unwrap();
        assert_eq!(holes.iter().map(size).sum::<u64>(), backed_bytes);
    }
}

#[test]
fn a_shortage_overrides_the_retention() {
    let (mut pages, object) = (pages(256 * MIB, Some(Millis::MAX)), 64..100 * MIB);
    put(&mut pages, &object, 0);
    pages.remove(&object, 0);
    sweep(&mut pages, 1_000_000, false);
    assert_eq!(pages.returned_bytes(), 0);
    sweep(&mut pages, 1_000_000, true);
    assert_eq!(pages.returned_bytes(), 100 * MIB);
}

#[test]
fn only_an_object_that_can_reach_a_punch_waits_for_it() {
    let (mut pages, object) = (pages(256 * MIB, Some(0)), 64..100 * MIB);
    put(&mut pages, &object, 0);
    put(&mut pages, &(100 * MIB + 64..101 * MIB), 0);
    pages.remove(&object, 0);
    let (mut due, used_at) = pages.expired(0, false).remove(0);
    assert_eq!(pages.begin_punch(&mut due, used_at).unwrap().start, 98 * MIB);
    let waits =
        [MIB, 97 * MIB, 98 * MIB - 300, 100 * MIB, 101 * MIB].map(|n| pages.may_meet_punch(n));
    assert_eq!(waits, [false, false, true, true, false]);
}

#[test]
fn objects_that_overlap_or_are_unknown_are_refused() {
    let mut pages = pages(MIB, None);
    put(&mut pages, &(1024..2048), 0);
    for object in [1024..1024, 1024..2048, 64..1025, 2047..4096, 4096..2 * MIB] {
        assert!(pages.add(&object, 0, |_| false).is_none(), "{object:?}");
    }
    assert!(!pages.remove(&(4096..8192), 0));
}

proptest! {
    /// Objects come and go as dlmalloc would place them, also in the middle of a punch.
    #[test]
    fn exactly_the_pages_near_nothing_are_returned(
        steps in prop::collection::vec((0..4u8, 0..40_000u64, any::<prop::sample::Index>()), 1..200),
    ) {
        let mut pages = pages(16 * MIB, Some(0));
        let mut objects: Vec<Extent> = Vec::new();
        let is_needed = |objects: &[Extent], extent: &Extent| {
            let near = |o: &Extent| o.start < extent.end + 512 && extent.start < o.end + 512;
            extent.start == 0 || objects.iter().any(near)
        };
        for (action, bytes, choice) in steps {
            match action {
                0 | 1 => {
                    if pages.may_meet_punch(bytes) {
                        pages.end_punch();
                    }
                    let ends = objects.iter().map(|object| object.end).chain([0]);
                    let places = ends.map(|end| (end + 16).next_multiple_of(64));
                    let fits = |at: &u64| objects.iter().all(|o| o.end < *at || at + bytes + 16 < o.start);
                    let start = *choice.get(&places.filter(fits).collect::<Vec<_>>());
                    put(&mut pages, &(start..start + bytes), 0);
                    objects.push(start..start + bytes);
                }
                2 if !objects.is_empty() => {
                    prop_assert!(pages.remove(&objects.swap_remove(choice.index(objects.len())), 0));
                }
                _ => {
                    pages.end_punch();
                    if let Some((mut due, used_at)) = pages.expired(0, false).pop() {
                        pages.begin_punch(&mut due, used_at);
                    }
                }
            }
            prop_assert!(!pages.holes().chain(pages.punching.clone()).any(|e| is_needed(&objects, &e)));
        }
        pages.end_punch();
        sweep(&mut pages, 0, false);
        for page in (0..pages.untouched_from).step_by(4096) {
            let is_kept = !pages.returned.contains(&page);
            prop_assert_eq!(is_kept, is_needed(&objects, &(page..page + PAGE_BYTES)));
        }
        prop_assert_eq!(pages.returned_bytes(), pages.holes().map(|hole| size(&hole)).sum::<u64>());
    }
}
