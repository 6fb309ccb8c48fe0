//! The messages. A member sends `Hello`, hears `Challenge`, sends `Join` and hears `Welcome`.
//! After that each request has one reply. The keeper never speaks first.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{CacheSize, ChunkOrder, InventoryPage, Nonce, Proof, RunningNode};
use crate::sys::process::ProcessId;
use crate::table::ObjectId;
pub(crate) use crate::{DiskFault, Holder, Limit};
use crate::{Error, Full};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Hello {
        challenge: Nonce,
    },
    /// Without a proof, a private store gives statistics only.
    Join {
        proof: Option<Proof>,
    },
    Allocate(Allocation),
    /// A slot with no block, whose lifetime bounds that of tickets.
    OpenScope {
        member: u16,
    },
    /// The scope that a job's processes share, open at least while `root` runs.
    JobScope {
        job: Nonce,
        root: ProcessId,
    },
    /// Keeps `children` alive as long as the sender's draft `parent`.
    Nest {
        parent: ObjectId,
        children: Vec<ObjectId>,
    },
    /// A ticket for an object whose slot has one already.
    IssueTicket {
        object: ObjectId,
        scope: ObjectId,
    },
    RedeemTicket {
        scope: ObjectId,
        serial: u64,
    },
    /// Brings a spilled object back, into the block of the sender's draft if it needs one.
    Restore {
        object: ObjectId,
        into: Option<ObjectId>,
    },
    /// A piece of a spilled object, for when no room can be made for it.
    ReadSpilled {
        object: ObjectId,
        at: u64,
    },
    SetName {
        name: String,
        object: ObjectId,
        ttl_ms: Option<u64>,
    },
    /// The line of code that created the sender's draft, for the inventory.
    SetOrigin {
        object: ObjectId,
        origin: String,
    },
    Lookup {
        name: String,
        wait_ms: u16,
    },
    Delete {
        name: String,
    },
    /// The next page of names, in order.
    List {
        after: String,
    },
    Stats,
    /// For the error of a member that has given up on a shortage, so it counts as a refusal.
    Holders,
    /// Members and the `largest` objects, as far as one page of slots shows them.
    Inventory {
        from_slot: u32,
        largest: u16,
    },
    /// Frees the records of dead members now.
    Probe,
    Trim,
    /// Keeps the pages of an object's block where they are, until `Unpin` or the member's death.
    Pin {
        object: ObjectId,
        pinner: Pinner,
    },
    Unpin {
        slot: u32,
        pinner: Pinner,
    },
    /// The whole node's configuration, for root and the server's own user.
    Node,
    /// The scope that is the cache of all who know `key`, open at least while `root` runs. A named
    /// one also stays for as long as it holds anything.
    OpenCache {
        key: Nonce,
        root: ProcessId,
        is_named: bool,
    },
    /// One block for a cache, if there is room to spare now.
    AllocateChunk(Allocation, ChunkOrder),
    MeasureCache(ObjectId),
    ClearCache(ObjectId),
}

/// Whose pin it is. A member may register a block once for reading and once for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Pinner {
    pub member: u16,
    pub is_writable: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub member: u16,
    pub block_bytes: u64,
    /// Blocks wanted. One is enough.
    pub count: u16,
    pub wait_ms: u16,
    pub room: Room,
    pub huge_pages: bool,
    pub payer: Payer,
}

/// Stands for the memory cgroup that is charged for the pages that a member backs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Payer(pub u32);

/// The writer's headroom. The store's size is read first, so that whatever is granted but
/// missing from it can be counted against the headroom, and no two writers spend the same room.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Room {
    pub arena_backed_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reply {
    /// First in every version, so that even a stranger can find the text in it.
    Refused(Refusal),
    Challenge {
        proof: Option<Proof>,
        challenge: Nonce,
    },
    /// Comes with the arena's and the table's descriptors.
    Welcome(Welcome),
    Granted(Grant),
    Short(Shortage),
    Object(Option<ObjectId>),
    /// The object is on disk, and needs a block of this size.
    Spilled {
        bytes: u64,
        checksum: u64,
    },
    Bytes(Vec<u8>),
    Serial(u64),
    Done(bool),
    Names(Vec<NamedObject>),
    Stats(Stats),
    Holders(Vec<Holder>),
    Inventory(InventoryPage),
    /// The whole block, unless it cannot be pinned.
    Pinned(Option<Range<u64>>),
    /// `None` from a store that is not a node's tenant.
    Node(Option<RunningNode>),
    CacheSize(CacheSize),
    /// No chunk can be spared, for a reason that is about to pass.
    NotYet,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Refusal {
    /// As text, like the next, since its reader may be a stranger or of another version.
    Protocol(String),
    AccessDenied(String),
    Full(Shortage),
    ObjectGone,
    Unreadable(DiskFault),
    /// Why a private keeper gave up.
    NotStarted(String),
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Protocol(why) => Self::Protocol(format!("the store refused a message: {why}")),
            Refusal::AccessDenied(why) => Self::AccessDenied(why),
            Refusal::Full(shortage) => Full::from(shortage).into(),
            Refusal::NotStarted(why) => {
                Self::System { action: "start the store", source: std::io::Error::other(why) }
            }
            Refusal::ObjectGone => Self::object_gone(),
            Refusal::Unreadable(fault) => Self::ObjectGone(format!(
                "the object was spilled, and cannot be read back: {fault}. Check the disk of the spill directory."
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub store_id: u64,
    pub arena_bytes: u64,
    pub slots: u32,
    /// An observer or an administrator gets no descriptors, and may ask for little.
    pub is_member: bool,
    pub spills: bool,
}

/// Blocks of the size asked for, side by side from `offset`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub blocks: Vec<ObjectId>,
    pub offset: u64,
    /// Pages for the writer to back, once it has claimed every block.
    pub cold: Vec<Range<u64>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Shortage {
    pub limit: Limit,
    pub room_bytes: u64,
    /// It would not fit even if the store were empty.
    pub hopeless: bool,
    /// Why spilling has not made room.
    pub disk: Option<DiskFault>,
}

impl Shortage {
    pub(crate) fn of(limit: Limit, room_bytes: u64) -> Self {
        Self { limit, room_bytes, hopeless: false, disk: None }
    }
}

impl From<Shortage> for Full {
    fn from(Shortage { limit, room_bytes, hopeless, disk }: Shortage) -> Self {
        Self { room_bytes, is_hopeless: hopeless, disk, ..Self::new(limit) }
    }
}

/// An entry in a store's list of names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NamedObject {
    /// What it is found by.
    pub name: String,
    /// With the object's header.
    pub bytes: u64,
    /// Since it got the name.
    pub age: Duration,
    /// `None` for a name with no time to live.
    pub expires_in: Option<Duration>,
}

/// Where a store's memory is. At rest, `backed_bytes` is the sum of the six figures after it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Stats {
    /// The configured limit, or else how far the store could grow now.
    pub limit_bytes: u64,
    /// What no other tenant can take.
    pub reserve_bytes: u64,
    /// What the kernel reports for the store's files.
    pub backed_bytes: u64,
    /// Objects and drafts that something holds, with their headers.
    pub live_bytes: u64,
    /// The rest of the blocks and pages that those occupy.
    pub slack_bytes: u64,
    /// Free, and kept for reuse.
    pub warm_bytes: u64,
    /// Held by caches, and given back when anything else needs it.
    pub cached_bytes: u64,
    /// The shared table.
    pub bookkeeping_bytes: u64,
    /// Given back, but not yet let go of by the kernel.
    pub returning_bytes: u64,
    /// Objects that are on disk and not in memory.
    pub spilled_bytes: u64,
    /// Blocks, live or warm, that are registered with a GPU.
    pub pinned_bytes: u64,
    /// The most that the arena has held.
    pub peak_bytes: u64,
    /// The most that caches have held.
    pub cached_peak_bytes: u64,
    /// Samples that a cache had, since the store started.
    pub cache_hits: u64,
    /// Samples that a cache did not have, since the store started.
    pub cache_misses: u64,
    /// How many objects there are.
    pub objects: u64,
    /// How many names there are.
    pub names: u64,
    /// Connected processes.
    pub members: u64,
    /// Requests for blocks that reached the keeper. Flat while producers recycle their own.
    pub grants: u64,
    /// Bytes that had to be newly backed, since the store started.
    pub cold_granted_bytes: u64,
    /// Calls that are waiting for room now.
    pub waiters: u64,
    /// Calls that have failed for want of room, and clients that were turned away, since the start.
    pub refusals: u64,
    /// Failures of the spill file, since the start.
    pub spill_errors: u64,
    /// `false` where the kernel's figure is unknown, as on gVisor. `backed_bytes` and
    /// `bookkeeping_bytes` are then the keeper's estimates.
    pub is_measured: bool,
    /// `false` where the kernel punches no holes, so that freed memory stays warm.
    pub returns_memory: bool,
    /// In the keeper's own PID namespace.
    pub keeper_pid: u32,
    /// Whose figures these are: `default`, unless the store was configured with tenants.
    pub tenant: String,
}
