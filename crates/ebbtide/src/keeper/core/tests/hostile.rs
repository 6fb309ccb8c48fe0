//! Whatever members send or write into the table, the keeper answers and keeps its books.

use proptest::prelude::*;
use proptest::sample::select;
use rangemap::RangeSet;

use super::sim::{ARENA_BYTES, PAGE, SLOTS, Sim, blank_table};
use crate::keeper::Config;
use crate::keeper::core::Millis;
use crate::protocol::{Allocation, Payer, Pinner, Reply, Request, Room};
use crate::sys::process::ProcessId;
use crate::table::{MAX_GENERATION, ObjectId, Shared, Table};
use crate::units::MIB;
use crate::{Retain, Size};

#[derive(Clone, Debug)]
enum Mischief {
    Send(Request),
    /// Gives the rest something real to damage.
    Put {
        bytes: u64,
        is_kept: bool,
    },
    Write {
        position: usize,
        value: u64,
    },
    Flip {
        position: usize,
        bit: u32,
    },
    Fill {
        start: usize,
        count: usize,
        value: u64,
    },
    Disconnect(u64),
    Wait(Millis),
}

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
        1 => name().prop_map(|name| Delete { name }),
        1 => name().prop_map(|after| List { after }),
        1 => (number(), any::<u16>())
            .prop_map(|(slot, largest)| Inventory { from_slot: slot as u32, largest }),
        2 => select(vec![Stats, Holders, Probe, Trim, Hello { challenge: [0; 16] }, Join { proof: None }]),
    ]
}

fn mischief() -> impl Strategy<Value = Mischief> {
    use Mischief::*;
    let (records, end) = (Table::word_count(0), Table::word_count(SLOTS));
    let position = move || prop_oneof![4 => records..records + 64, 1 => 0..48usize, 1 => 0..end];
    let state = (records / 8..records / 8 + 8).prop_map(|record| record * 8);
    prop_oneof![
        8 => request().prop_map(Send),
        4 => (prop_oneof![1..2000u64, (1..128u64).prop_map(|n| n * 64)], any::<bool>()).prop_map(|(n, is_kept)| Put { bytes: n * 64, is_kept }),
        3 => (position(), number()).prop_map(|(position, value)| Write { position, value }),
        1 => (position(), 0..64u32).prop_map(|(position, bit)| Flip { position, bit }),
        2 => (state, 38..47u32).prop_map(|(position, bit)| Flip { position, bit }),
        1 => (position(), prop_oneof![0..64usize, 0..end], number())
            .prop_map(|(start, count, value)| Fill { start, count, value }),
        1 => (0..100u64).prop_map(Disconnect),
        2 => (0..1_500u64).prop_map(Wait),
    ]
}

/// The keeper's private records never give out a byte twice, whatever the table says.
fn check_books(sim: &Sim<'_>) {
    let keeper = &sim.keeper;
    let mut used = RangeSet::new();
    let holes = keeper.host.punches.iter().flat_map(|punch| punch.arena.iter().cloned());
    let blocks = keeper.ledger.iter().map(|(_, block)| block.range());
    for range in blocks.chain(keeper.margins.values().cloned()).chain(holes) {
        if !range.is_empty() {
            assert!(range.end <= ARENA_BYTES && !used.overlaps(&range), "{range:?} is used twice");
            used.insert(range);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_gets_one_reply_whatever_the_table_holds(
        limit_bytes in prop::option::of(select(vec![MIB, 64 * MIB, u64::MAX])),
        capacity_bytes in select(vec![0, 64 * MIB, u64::MAX]),
        retain in select(vec![Retain::Adaptive, Retain::For(Default::default()), Retain::Forever]),
        spills: bool,
        mischief in prop::collection::vec(mischief(), 0..100),
    ) {
        let config = Config::default().retain(retain);
        let words = blank_table();
        let mut sim = Sim::on(&words, limit_bytes.map(Size).into_iter().fold(config, Config::limit));
        sim.kernel().capacity_bytes = capacity_bytes;
        sim.kernel().running.insert(1);
        if spills {
            sim.keeper.enable_spilling(64 * MIB);
        }
        let member = sim.join();
        let mut waiting = Vec::new();
        for mischief in mischief {
            match mischief {
                Mischief::Send(request) => waiting.push(sim.send(request)),
                Mischief::Put { bytes, is_kept } => {
                    let Ok(grant) = sim.ask(member, bytes, 1) else { continue };
                    for block in sim.claim_all(member, &grant, bytes) {
                        sim.back(&grant);
                        sim.seal(member, &block, bytes / 2);
                        if !is_kept {
                            sim.release(member, &block);
                        }
                    }
                }
                Mischief::Write { position, value } => words[position].write(value),
                Mischief::Flip { position, bit } => {
                    words[position].write(words[position].get() ^ 1 << bit);
                }
                Mischief::Fill { start, count, value } => {
                    words[start..].iter().take(count).for_each(|word| word.write(value));
                }
                Mischief::Disconnect(client) => {
                    sim.keeper.disconnected(client);
                    sim.reply_to(client);
                    waiting.retain(|waiter| *waiter != client);
                }
                Mischief::Wait(duration_ms) => sim.advance(duration_ms),
            }
            check_books(&sim);
        }
        sim.advance(2_500);
        prop_assert!(matches!(sim.call(Request::Stats), Reply::Stats(_)));
        let mut answered: Vec<_> = sim.keeper.replies.iter().map(|(client, _)| *client).collect();
        answered.sort_unstable();
        prop_assert_eq!(answered, waiting);
    }
}
