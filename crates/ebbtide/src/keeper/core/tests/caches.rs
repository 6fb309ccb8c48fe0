//! A cache takes only what is free, and gives way to everything.

use super::sim::{Block, Sim};
use crate::Size;
use crate::keeper::Config;
use crate::keeper::core::Budget;
use crate::keeper::core::caches::Among;
use crate::protocol::{ChunkOrder, Quota, Reply, Request};
use crate::sys::Abilities;
use crate::sys::process::ProcessId;
use crate::table::{Hold, MemberId, ObjectId, Shared};
use crate::units::{GIB, MIB};

const CHUNK_BYTES: u64 = 4 * MIB;

fn limited(bytes: u64) -> Sim<'static> {
    Sim::new(Config::default().limit(Size(bytes)))
}

fn open(sim: &mut Sim<'_>, member: MemberId, key: u8, is_named: bool) -> ObjectId {
    let scope = sim.open_cache(key, ProcessId::NOBODY, is_named).unwrap();
    assert!(sim.slot(scope).take(member, Hold::Ref, scope.generation()));
    scope
}

fn add(sim: &mut Sim<'_>, member: MemberId, order: ChunkOrder) -> Option<Block> {
    let grant = sim.ask_for_chunk(member, CHUNK_BYTES, order)?;
    let chunk = sim.accept_chunk(member, &grant, CHUNK_BYTES)?;
    sim.slot(chunk.id).release(member, Hold::View);
    Some(chunk)
}

fn fill(sim: &mut Sim<'_>, member: MemberId, cache: ObjectId, limit: Option<u64>) -> Vec<Block> {
    let order = ChunkOrder { cache, limit_bytes: limit, is_index: false };
    std::iter::from_fn(|| add(sim, member, order)).collect()
}

fn full_cache(sim: &mut Sim<'_>) -> (MemberId, Vec<Block>) {
    let member = sim.join();
    let cache = open(sim, member, 1, false);
    (member, fill(sim, member, cache, None))
}

#[test]
fn it_leaves_a_fifth_of_the_headroom_and_then_stays() {
    let mut sim = Sim::new(Config::default());
    sim.kernel().capacity_bytes = 1000 * MIB;
    let (_, chunks) = full_cache(&mut sim);
    sim.advance(120_000);
    let stats = sim.stats();
    assert_eq!((stats.cached_bytes, sim.backed_bytes()), (800 * MIB, 800 * MIB));
    assert_eq!((stats.objects, stats.warm_bytes, stats.slack_bytes, stats.refusals), (0, 0, 0, 0));
    assert!(chunks.iter().all(|chunk| sim.is_cached(chunk.id)));
}

#[test]
fn it_shrinks_ahead_of_a_heap_that_grows_by_two_gigabytes_a_second() {
    let mut sim = Sim::new(Config::default());
    sim.kernel().capacity_bytes = 1000 * MIB;
    full_cache(&mut sim);
    while sim.kernel().capacity_bytes > 0 {
        sim.kernel().capacity_bytes -= 2 * MIB;
        sim.advance(1);
        while sim.finish_punch() {}
        assert!(sim.backed_bytes() <= sim.kernel().capacity_bytes);
    }
}

#[test]
fn a_request_takes_warm_memory_first_and_then_no_more_cached_than_it_needs() {
    let mut sim = limited(256 * MIB);
    let writer = sim.join();
    let spare = sim.put(writer, 64 * MIB);
    let (_, chunks) = full_cache(&mut sim);
    sim.release(writer, &spare);
    sim.put(writer, 90 * MIB);
    assert!(chunks.iter().all(|chunk| sim.is_cached(chunk.id)));
    let before = sim.stats().cached_bytes;
    sim.put(writer, 40 * MIB);
    assert!((before - 72 * MIB..before).contains(&sim.stats().cached_bytes));
    sim.put(writer, 125 * MIB);
    assert_eq!((sim.stats().cached_bytes, sim.stats().refusals), (0, 0));
}

#[test]
fn a_writer_in_one_of_two_cgroups_gets_room_from_its_own_chunks() {
    let mut sim = Sim::new(Config::default());
    (sim.cgroups, sim.kernel().capacity_bytes) = (2, 1000 * MIB);
    let (other, member) = (sim.join(), sim.join());
    let cache = open(&mut sim, other, 1, false);
    let theirs = fill(&mut sim, other, cache, Some(100 * MIB));
    fill(&mut sim, member, cache, None);
    sim.put(member, 400 * MIB);
    assert!(theirs.iter().all(|chunk| sim.is_cached(chunk.id)));
}

#[test]
fn nothing_is_spilled_while_a_cache_can_make_the_room() {
    let mut sim = limited(256 * MIB);
    sim.keeper.enable_spilling(GIB);
    let writer = sim.join();
    sim.put(writer, 32 * MIB);
    full_cache(&mut sim);
    (0..6).for_each(|_| _ = sim.put(writer, 35 * MIB));
    sim.advance(1_000);
    assert_eq!(sim.kernel().written_bytes, 0);
}

#[test]
fn a_chunk_that_is_shed_stays_for_its_reader() {
    let mut sim = limited(64 * MIB);
    let (member, chunks) = full_cache(&mut sim);
    let read = &chunks[0];
    assert!(sim.slot(read.id).take(member, Hold::View, read.id.generation()));
    sim.put(member, 58 * MIB);
    assert!(sim.is_backed(&read.range) && !sim.is_cached(read.id));
    assert_eq!(sim.stats().live_bytes, 62 * MIB);
    sim.slot(read.id).release(member, Hold::View);
    sim.advance(500);
    assert_eq!(sim.backed_bytes(), 58 * MIB);
}

#[test]
fn the_index_goes_last_and_takes_the_rest_with_it() {
    let mut sim = limited(64 * MIB);
    let member = sim.join();
    let cache = open(&mut sim, member, 1, false);
    let order = ChunkOrder { cache, limit_bytes: None, is_index: true };
    let levels = [(); 2].map(|()| add(&mut sim, member, order).unwrap());
    fill(&mut sim, member, cache, None);
    sim.put(member, 48 * MIB);
    assert!(levels.iter().all(|level| sim.is_cached(level.id)));
    sim.put(member, 10 * MIB);
    assert_eq!(sim.stats().cached_bytes, 0);
}

#[test]
fn it_ends_with_its_last_process_and_leaves_its_counts() {
    let mut sim = limited(64 * MIB);
    let member = sim.join();
    let cache = open(&mut sim, member, 1, false);
    fill(&mut sim, member, cache, None);
    sim.slot(cache).cache_words().hits.write(7);
    sim.advance(3_000);
    sim.kill(member);
    sim.advance(1_000);
    assert_eq!((sim.backed_bytes(), sim.stats().cache_hits), (0, 7));
}

#[test]
fn a_named_one_waits_for_the_next_job_until_it_is_trimmed_or_another_wants_its_room() {
    for is_trimmed in [true, false] {
        let mut sim = limited(64 * MIB);
        let (first, second) = (sim.join(), sim.join());
        let cache = open(&mut sim, first, 1, true);
        let chunks = fill(&mut sim, first, cache, None);
        assert_eq!(sim.call(Request::Trim), Reply::Done(true));
        sim.kill(first);
        sim.advance(120_000);
        assert_eq!(sim.open_cache(1, ProcessId::NOBODY, true), Some(cache));
        assert!(chunks.iter().all(|chunk| sim.is_cached(chunk.id)));
        if is_trimmed {
            sim.call(Request::Trim);
            assert_eq!(sim.backed_bytes(), 0);
        } else {
            let other = open(&mut sim, second, 2, false);
            let turn = |_| (fill(&mut sim, second, other, None).len(), sim.finish_work()).0;
            assert_eq!((0..20).map(turn).sum::<usize>(), chunks.len());
        }
    }
}

#[test]
fn a_tenants_cache_gives_way_to_another_tenant_but_for_its_reserve() {
    let budget = Budget::default();
    budget.set_pool(128 * MIB);
    let [mut caching, mut needing] = [32 * MIB, 0].map(|reserve_bytes| {
        let mut sim = Sim::new(Config::default());
        sim.keeper.become_tenant("tenant", budget.open(|| ()));
        sim.keeper.set_terms(Quota { reserve_bytes, limit_bytes: GIB }, Default::default());
        sim
    });
    full_cache(&mut caching);
    assert!(caching.stats().cached_bytes > 128 * MIB);
    let member = needing.join();
    let client = needing.send(Request::Allocate(needing.allocation(member, 127 * MIB, 1)));
    caching.tick();
    caching.finish_work();
    assert!(matches!(needing.await_reply(client), Reply::Granted(_)));
    caching.advance(10_000);
    assert!((24 * MIB..=32 * MIB).contains(&caching.stats().cached_bytes));
}

#[test]
fn where_memory_cannot_go_back_it_takes_only_what_its_limit_says() {
    let mut sim = Sim::new(Config::default());
    sim.keeper.adapt_to(Abilities { punches_holes: false, ..Abilities::ALL });
    let member = sim.join();
    let cache = open(&mut sim, member, 1, false);
    assert_eq!(fill(&mut sim, member, cache, None).len(), 0);
    assert_eq!(fill(&mut sim, member, cache, Some(3 * CHUNK_BYTES)).len(), 3);
}

#[test]
fn where_memory_cannot_go_back_a_past_burst_does_not_empty_it() {
    let mut sim = limited(64 * MIB);
    sim.keeper.adapt_to(Abilities { punches_holes: false, ..Abilities::ALL });
    let member = sim.join();
    let burst = sim.put(member, 62 * MIB);
    sim.release(member, &burst);
    sim.advance(5_000);
    let cache = open(&mut sim, member, 1, false);
    assert_eq!(fill(&mut sim, member, cache, Some(3 * CHUNK_BYTES)).len(), 3);
    sim.advance(5_000);
    assert_eq!(sim.stats().cached_bytes, 3 * CHUNK_BYTES);
}

#[test]
fn a_cgroup_that_pays_for_the_index_does_not_take_anothers_entries_with_it() {
    let mut sim = Sim::new(Config::default());
    (sim.cgroups, sim.kernel().capacity_bytes) = (2, 1000 * MIB);
    let (other, member) = (sim.join(), sim.join());
    let cache = open(&mut sim, other, 1, false);
    let level = add(&mut sim, member, ChunkOrder { cache, limit_bytes: None, is_index: true });
    let theirs = fill(&mut sim, other, cache, Some(100 * MIB));
    let payer = sim.allocation(member, MIB, 1).payer;
    assert_eq!(sim.keeper.objects.caches.choose(cache.slot(), Among::ChargedTo(payer), GIB), []);
    assert!(theirs.iter().chain(&level).all(|chunk| sim.is_cached(chunk.id)));
}

#[test]
fn while_room_is_on_its_way_a_refusal_does_not_say_that_it_is_full() {
    let mut sim = limited(64 * MIB);
    let (first, second) = (sim.join(), sim.join());
    let unused = open(&mut sim, first, 1, true);
    fill(&mut sim, first, unused, None);
    sim.kill(first);
    sim.advance(2_000);
    let cache = open(&mut sim, second, 2, false);
    let ask = |sim: &mut Sim<'_>, limit_bytes| {
        let order = ChunkOrder { cache, limit_bytes, is_index: false };
        let client = sim.send(Request::AllocateChunk(sim.allocation(second, 32 * MIB, 1), order));
        sim.await_reply(client)
    };
    assert_eq!(ask(&mut sim, Some(MIB)), Reply::Done(false));
    assert_ne!(ask(&mut sim, None), Reply::Done(false));
}
