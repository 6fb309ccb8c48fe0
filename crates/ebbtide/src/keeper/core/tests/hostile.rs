//! Whatever members send or write into the table, the keeper answers and keeps its books.

use proptest::prelude::*;
use proptest::sample::select;

use super::seeds;
use super::sim::mischief::{Mischief, Position, Setting, endure};
use super::sim::{ARENA_BYTES, PAGE, SLOTS};
use crate::protocol::{Allocation, ChunkOrder, Payer, Pinner, Request, Room};
use crate::sys::process::ProcessId;
use crate::table::{MAX_GENERATION, ObjectId, Table};

fn number() -> impl Strategy<Value = u64> {
    let edges = vec![MAX_GENERATION - 1, MAX_GENERATION, ARENA_BYTES, u64::MAX - 63, u64::MAX];
    prop_oneof![0..8u64, select(edges), any::<u64>(), (1..1024u64).prop_map(|n| n * PAGE)]
}

fn id() -> impl Strategy<Value = ObjectId> {
    prop_oneof![
        6 => (0..6u32, 0..10u64).prop_map(|(slot, generation)| ObjectId::new(slot, generation)),
        1 => number().prop_map(ObjectId),
    ]
}

fn allocation() -> impl Strategy<Value = Allocation> {
    let short = || prop_oneof![4 => 1..4u16, 1 => 0..300u16, 1 => any::<u16>()];
    let bytes = prop_oneof![number(), (1..2000u64).prop_map(|n| n * 64)];
    (short(), bytes, short(), short(), number(), number(), any::<bool>()).prop_map(
        |(member, block_bytes, count, wait_ms, arena_backed_bytes, free_bytes, huge_pages)| {
            let room = Room { arena_backed_bytes, free_bytes };
            Allocation {
                member,
                block_bytes,
                count,
                wait_ms,
                room,
                huge_pages,
                payer: Payer(u32::from(count % 3)),
            }
        },
    )
}

fn request() -> impl Strategy<Value = Request> {
    use Request::*;
    let name = || select(vec![String::new(), "a".into(), "é".into(), "x".repeat(2000)]);
    let pinner = || {
        (0..3u16, any::<bool>()).prop_map(|(member, is_writable)| Pinner { member, is_writable })
    };
    let root = |pid| ProcessId { pid, start_ticks: 0, realm: 0 };
    prop_oneof![
        4 => allocation().prop_map(Allocate),
        1 => (0..3u8, 0..3u32, any::<bool>())
            .prop_map(move |(n, pid, is_named)| OpenCache { key: [n; 16], root: root(pid), is_named }),
        4 => (allocation(), id(), prop::option::of(number()), any::<bool>()).prop_map(
            |(request, cache, limit_bytes, is_index)| AllocateChunk(request, ChunkOrder { cache, limit_bytes, is_index })
        ),
        1 => prop_oneof![id().prop_map(MeasureCache), id().prop_map(ClearCache)],
        1 => any::<u16>().prop_map(|member| OpenScope { member }),
        1 => (0..3u8, 0..3u32).prop_map(move |(n, pid)| JobScope { job: [n; 16], root: root(pid) }),
        1 => (id(), prop::collection::vec(id(), 0..4))
            .prop_map(|(parent, children)| Nest { parent, children }),
        1 => (id(), id()).prop_map(|(object, scope)| IssueTicket { object, scope }),
        1 => (id(), number()).prop_map(|(scope, serial)| RedeemTicket { scope, serial }),
        1 => (name(), id(), prop::option::of(number()))
            .prop_map(|(name, object, ttl_ms)| SetName { name, object, ttl_ms }),
        1 => (name(), any::<u16>()).prop_map(|(name, wait_ms)| Lookup { name, wait_ms }),
        2 => (id(), prop::option::of(id())).prop_map(|(object, into)| Restore { object, into }),
        1 => (id(), number()).prop_map(|(object, at)| ReadSpilled { object, at }),
        2 => (id(), pinner()).prop_map(|(object, pinner)| Pin { object, pinner }),
        1 => (id(), pinner()).prop_map(|(id, pinner)| Unpin { slot: id.slot(), pinner }),
        1 => (id(), name()).prop_map(|(object, origin)| SetOrigin { object, origin }),
        1 => name().prop_map(|name| Delete { name }),
        1 => name().prop_map(|after| List { after }),
        1 => (number(), any::<u16>())
            .prop_map(|(slot, largest)| Inventory { from_slot: u32::try_from(slot % (1 << 32)).unwrap(), largest }),
        2 => select(vec![Stats, Holders, Probe, Trim, Hello { challenge: [0; 16] }, Join { proof: None }]),
    ]
}

fn mischief() -> impl Strategy<Value = Mischief> {
    use Mischief::*;
    let end = Table::word_count(SLOTS);
    let position = move || {
        prop_oneof![
            4 => (0..64usize).prop_map(Position::InSlots),
            1 => prop_oneof![0..48usize, 0..end].prop_map(Position::InTable),
        ]
    };
    let state = (0..8usize).prop_map(|slot| Position::InSlots(8 * slot));
    prop_oneof![
        8 => request().prop_map(Send),
        4 => (prop_oneof![1..2000u16, (1..128u16).prop_map(|n| n * 64)], any::<bool>()).prop_map(|(lines, is_kept)| Put { lines, is_kept }),
        2 => (0..3u8, 1..200u8).prop_map(|(key, pages)| Cache { key, pages }),
        3 => (position(), number()).prop_map(|(position, value)| Write { position, value }),
        1 => (position(), 0..64u8).prop_map(|(position, bit)| Flip { position, bit }),
        2 => (state, 38..47u8).prop_map(|(position, bit)| Flip { position, bit }),
        1 => (position(), prop_oneof![0..64usize, 0..end], number())
            .prop_map(|(start, count, value)| Fill { start, count, value }),
        1 => (0..100u64).prop_map(Disconnect),
        2 => (0..1_500u16).prop_map(Wait),
        1 => Just(FinishWork),
    ]
}

#[test]
fn every_request_gets_one_reply_whatever_the_table_holds() {
    let plan = (any::<u8>().prop_map(Setting), prop::collection::vec(mischief(), 0..100));
    seeds::check(256, &plan, |(setting, mischief)| endure(setting, mischief));
}
