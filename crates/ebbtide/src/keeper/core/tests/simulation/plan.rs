//! What a seed decides: the stores, and the steps that are taken in them.

use std::fmt;

use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::Retain;
use crate::keeper::core::Millis;
use crate::keeper::core::sim::{Call, PAGE};
use crate::table::Hold;
use crate::units::{KIB, MIB};

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// What the stores share as tenants. Without it there is one store, which is no tenant.
    pub pool_bytes: Option<u64>,
    pub stores: Vec<Store>,
    pub moves: Vec<Move>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Store {
    pub limit_bytes: Option<u64>,
    /// Of the limit.
    pub reserve_quarters: u64,
    pub capacity_bytes: u64,
    pub spill_limit_bytes: Option<u64>,
    pub retain: Retain,
    pub huge_pages: bool,
    pub cgroups: u16,
    pub members: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Move {
    pub step: Step,
    pub store: Index,
    /// The member, and two things to take the step with.
    pub choices: [Index; 3],
}

impl fmt::Debug for Move {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.step)
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    /// Asks for blocks, and leaves the grant to later steps.
    Ask {
        bytes: u64,
        count: u16,
        wait_ms: u16,
    },
    /// Claims a grant, or backs one that is claimed.
    Accept,
    /// Waits for blocks, and accepts them at once.
    Put {
        bytes: u64,
        count: u16,
    },
    /// Puts and seals objects, and keeps only refs, which is what leads to spilling.
    Hoard {
        bytes: u64,
        count: u16,
    },
    Seal,
    Take(Hold),
    Release,
    ReleaseAll,
    Recycle,
    Retire,
    Nest,
    OpenScope,
    JoinJob,
    /// The job's first process exits.
    EndJob,
    Issue,
    Redeem,
    Name {
        ttl_ms: Option<u64>,
    },
    Delete,
    AddChunk {
        bytes: u64,
    },
    ViewChunk,
    /// A member punches a chunk itself.
    GiveBackChunk,
    ClearCaches,
    Pin,
    Unpin,
    Restore,
    /// Reads a piece of a spilled object without bringing it back.
    Peek,
    /// Seals every draft, and leaves a ref in place of each view.
    StopViewing,
    Join,
    Fork,
    Die,
    /// A member gives up waiting for a reply.
    HangUp,
    Trim,
    Stats,
    FinishPunch,
    FinishTransfer,
    /// Has all calls of a kind fail, until the next such step.
    Outage(Option<Call>),
    Wait(Millis),
    /// Time passes, and no punch or transfer ends.
    Stall(Millis),
    Rest,
}

fn bytes() -> impl Strategy<Value = u64> {
    let times = |unit, most: u64| (1..most).prop_map(move |n| n * unit);
    prop_oneof![times(64, 100), times(PAGE, 20), times(PAGE, 600)]
}

/// What members do, which takes no time of its own.
fn work() -> impl Strategy<Value = Step> {
    use Step::*;
    let count = || prop_oneof![4 => Just(1), 2 => 2..6u16, 1 => 60..=256u16];
    prop_oneof![
        3 => (bytes(), count(), select(vec![0, 20, 100]))
            .prop_map(|(bytes, count, wait_ms)| Ask { bytes, count, wait_ms }),
        4 => (bytes(), count()).prop_map(|(bytes, count)| Put { bytes, count }),
        2 => (16..300u64, 1..8u16).prop_map(|(n, count)| Hoard { bytes: n * PAGE, count }),
        16 => select(vec![Accept, Seal, Seal, Release, Recycle]),
        8 => select(vec![Take(Hold::Ref), Take(Hold::View), Nest, Issue, Issue, Redeem]),
        8 => select(vec![ReleaseAll, Retire, OpenScope, Delete, Join, Fork, Die, Stats, FinishPunch]),
        10 => select(vec![StopViewing, FinishTransfer, Restore, Restore, Peek]),
        6 => select(vec![Pin, Pin, Unpin, JoinJob, EndJob, HangUp]),
        1 => prop::option::of(0..3_000u64).prop_map(|ttl_ms| Name { ttl_ms }),
        1 => Just(Trim),
        6 => (1..150u64).prop_map(|pages| AddChunk { bytes: pages * PAGE }),
        2 => select(vec![ViewChunk, ViewChunk, GiveBackChunk, GiveBackChunk, ClearCaches]),
    ]
}

fn store(members: Vec<usize>) -> impl Strategy<Value = Store> {
    let sizes = (
        prop::option::weighted(0.7, MIB..8 * MIB),
        0..=4u64,
        prop_oneof![512 * KIB..8 * MIB, Just(1024 * MIB)],
        prop::option::weighted(0.6, MIB..16 * MIB),
    );
    let retain = select(vec![Retain::Adaptive, Retain::Adaptive, Retain::For(Default::default())]);
    (sizes, retain, any::<bool>(), 1..3u16, select(members)).prop_map(
        |(sizes, retain, huge_pages, cgroups, members)| Store {
            limit_bytes: sizes.0,
            reserve_quarters: sizes.1,
            capacity_bytes: sizes.2,
            spill_limit_bytes: sizes.3,
            retain,
            huge_pages,
            cgroups,
            members,
        },
    )
}

fn plan(
    stores: impl Strategy<Value = Vec<Store>>,
    step: impl Strategy<Value = Step>,
    most_moves: usize,
) -> impl Strategy<Value = Plan> {
    let one = (step, any::<Index>(), any::<[Index; 3]>());
    let one = one.prop_map(|(step, store, choices)| Move { step, store, choices });
    let pool_bytes = prop::option::weighted(0.6, 0..8 * MIB);
    (pool_bytes, stores, prop::collection::vec(one, 0..most_moves)).prop_map(
        |(pool_bytes, mut stores, moves)| {
            stores.truncate(if pool_bytes.is_some() { usize::MAX } else { 1 });
            Plan { pool_bytes, stores, moves }
        },
    )
}

pub(super) fn long() -> impl Strategy<Value = Plan> {
    let step = prop_oneof![
        59 => work(),
        1 => prop::option::weighted(0.7, select(Call::ALL.to_vec())).prop_map(Step::Outage),
        4 => prop_oneof![0..200u64, 0..3_000u64].prop_map(Step::Wait),
        1 => (0..1_500u64).prop_map(Step::Stall),
        1 => Just(Step::Rest),
    ];
    // Members from the seventeenth on have their holds in another bank.
    plan(prop::collection::vec(store(vec![1, 3, 18, 40]), 1..=4), step, 400)
}

/// Makes few enough calls that each can be failed in a run of its own.
pub(super) fn short() -> impl Strategy<Value = Plan> {
    let step = prop_oneof![
        14 => work(),
        2 => (64..300u64).prop_map(|n| Step::Hoard { bytes: n * PAGE, count: 3 }),
        3 => select(vec![Step::Restore, Step::Restore, Step::Peek]),
        1 => (0..600u64).prop_map(Step::Wait),
        // The keeper searches for pages only once a punch has left some.
        1 => select(vec![Some(Call::Split), None]).prop_map(Step::Outage),
    ];
    plan(prop::collection::vec(store(vec![1, 2]), 1..=2), step, 100)
}
