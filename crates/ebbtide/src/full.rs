//! Why a store has no room: as data, and in words.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Size;

/// What [`Error::StoreFull`](crate::Error::StoreFull) carries.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Full {
    /// Which was hit.
    pub limit: Limit,
    /// The size of the block, if one was wanted.
    pub wanted_bytes: Option<u64>,
    /// What the limit left.
    pub room_bytes: u64,
    /// It would not fit even if the store were empty.
    pub is_hopeless: bool,
    /// Why spilling has not made room.
    pub disk: Option<DiskFault>,
    /// Largest first. An object with several holders counts for each.
    pub holders: Vec<Holder>,
}

/// Something that can run out.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Limit {
    /// The store's own limit.
    Store {
        /// Its size.
        bytes: u64,
    },
    /// The tenant's own limit.
    Tenant {
        /// Its size.
        bytes: u64,
    },
    /// What tenants share beyond their reserves, and how much of it the other tenants hold.
    Pool {
        /// This tenant's reserve.
        reserve_bytes: u64,
        /// What all reserves leave.
        pool_bytes: u64,
        /// What the others have borrowed.
        others_bytes: u64,
    },
    /// Free memory, be it bounded by a container or by the machine.
    Headroom,
    /// The limit of the writer's cgroup, or of one above it.
    Container {
        /// Its size.
        bytes: u64,
    },
    /// The machine's memory.
    Machine {
        /// Its size.
        bytes: u64,
    },
    /// It refused to back a page, as where overcommit is strict.
    Kernel,
    /// The process's own memory, for a spilled object that the store has no room for.
    Process,
    /// The store's address range.
    Arena {
        /// Its size.
        bytes: u64,
    },
    /// What `ulimit` allows a store's files.
    FileSize {
        /// The largest file.
        bytes: u64,
    },
    /// Objects that exist at once.
    Objects {
        /// The most that there may be.
        count: u32,
    },
    /// Names that exist at once.
    Names {
        /// The most that there may be.
        count: u32,
    },
    /// What the keeper may spend on a tenant's names.
    NameBytes {
        /// The most that they may take.
        bytes: u64,
    },
    /// Names, refs inside objects and second tickets.
    Holds {
        /// The most that there may be.
        count: u64,
    },
    /// Connected processes.
    Members {
        /// The most that there may be.
        count: usize,
    },
    /// A forked child got no member record: there were none left, or no descriptor.
    Fork {
        /// How many member records there are.
        count: usize,
    },
}

/// What went wrong with a spill file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
pub enum DiskFault {
    /// Writes that would make room have not ended.
    #[error("the disk is still writing")]
    Busy,
    /// The file has reached its limit.
    #[error("the spill limit ({}) is reached", Size(*bytes))]
    Limit {
        /// Its size.
        bytes: u64,
    },
    /// The system's error number.
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Errno(i32),
    /// What was read back has the wrong checksum.
    #[error("its data is damaged")]
    Damaged,
}

/// Something that keeps objects in a store's memory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// Who or what it is.
    pub kind: HolderKind,
    /// The memory of the objects that it keeps.
    pub bytes: u64,
    /// How many those are.
    pub objects: u64,
}

/// What can keep an object.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HolderKind {
    /// The pid is as the process sees it.
    Process {
        /// Its id.
        pid: u32,
        /// The start of its command line.
        label: String,
    },
    /// Messages that have not been received.
    InTransit,
    /// Names, and objects that contain refs.
    Stored,
}

impl Full {
    /// With no figures yet.
    pub fn new(limit: Limit) -> Self {
        let holders = Vec::new();
        Self { limit, wanted_bytes: None, room_bytes: 0, is_hopeless: false, disk: None, holders }
    }

    /// Adds the size of the block that was wanted.
    pub fn wanting(self, bytes: u64) -> Self {
        Self { wanted_bytes: Some(bytes), ..self }
    }

    /// Which limit was hit and how, with no advice.
    pub(crate) fn cause(&self) -> String {
        let room = Size(self.room_bytes);
        let exceeded = |limit: &str, bytes| match self.is_hopeless {
            true => format!("with its bookkeeping, that is more than {limit} ({})", Size(bytes)),
            false => format!("{limit} ({}) leaves {room}", Size(bytes)),
        };
        let reached =
            |count: &dyn fmt::Display, what| format!("the store has its limit of {count} {what}");
        match self.limit {
            Limit::Store { bytes } => exceeded("the store's limit", bytes),
            Limit::Tenant { bytes } => exceeded("the tenant's limit", bytes),
            Limit::Pool { reserve_bytes, pool_bytes, others_bytes } => {
                let reserve = Size(reserve_bytes);
                let limit = format!(
                    "the tenant's reserve ({reserve}) with its part of the memory that tenants share"
                );
                match exceeded(&limit, pool_bytes) {
                    cause if self.is_hopeless || others_bytes == 0 => cause,
                    cause => format!("{cause}. Other tenants hold {} of it", Size(others_bytes)),
                }
            }
            Limit::Headroom => format!("the container's or the machine's memory leaves {room}"),
            Limit::Container { bytes } => {
                format!("the container's memory limit ({}) leaves {room}", Size(bytes))
            }
            Limit::Machine { bytes } => {
                format!("the machine's memory ({}) leaves {room}", Size(bytes))
            }
            Limit::Kernel => "the kernel refused to back a page".into(),
            Limit::Process => "the store and this process's memory are both full".into(),
            Limit::Arena { bytes } => format!(
                "the store's address range ({}), which `ulimit -v` and `-f` also bound, has no gap \
                 that large",
                Size(bytes)
            ),
            Limit::FileSize { bytes } => {
                format!("`ulimit -f` and `ulimit -v` allow files of only {}", Size(bytes))
            }
            Limit::Objects { count } => reached(&count, "objects"),
            Limit::Names { count } => reached(&count, "names"),
            Limit::NameBytes { bytes } => {
                format!(
                    "the tenant's names take all of the {} that its limit allows for names",
                    Size(bytes)
                )
            }
            Limit::Holds { count } => {
                reached(&count, "names, refs inside objects and refs in transit")
            }
            Limit::Members { count } => reached(&count, "connected processes"),
            Limit::Fork { count } => format!(
                "this process could not join the store when it was forked: the store had its limit \
                 of {count} processes, or the parent had no descriptor to spare"
            ),
        }
    }

    fn advice(&self) -> &'static str {
        let own_bytes = self
            .holders
            .iter()
            .map(|holder| holder.bytes)
            .fold(self.room_bytes, u64::saturating_add);
        match self.limit {
            Limit::Kernel => "Free some memory.",
            Limit::FileSize { .. } => "Raise them.",
            Limit::Names { .. } => "Delete some.",
            Limit::NameBytes { .. } => "Delete some, or raise the limit.",
            Limit::Members { .. } | Limit::Fork { .. } => "Use fewer processes.",
            _ if self.is_hopeless => "Store less at a time, or raise the limit.",
            Limit::Pool { others_bytes: 1.., .. } if Some(own_bytes) < self.wanted_bytes => {
                "Wait for them to let go, or have this tenant's reserve raised."
            }
            _ => "Drop references, or raise the limit.",
        }
    }
}

impl fmt::Display for Full {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(bytes) = self.wanted_bytes {
            write!(f, "cannot place {}: ", Size(bytes))?;
        }
        write!(f, "{}.", self.cause())?;
        if let Some(fault) = self.disk {
            write!(f, " Nothing more can be spilled: {fault}.")?;
        }
        if !self.holders.is_empty() {
            let holders: Vec<_> = self.holders.iter().map(Holder::to_string).collect();
            write!(f, "\nLargest holders: {}.", holders.join(", "))?;
        }
        write!(f, " {}", self.advice())
    }
}

impl Limit {
    /// A word for programs to match, and the limit's figure: in bytes, or a count.
    pub fn name_and_size(self) -> (&'static str, Option<u64>) {
        match self {
            Self::Store { bytes } => ("store", Some(bytes)),
            Self::Tenant { bytes } => ("tenant", Some(bytes)),
            Self::Pool { pool_bytes, .. } => ("pool", Some(pool_bytes)),
            Self::Headroom => ("headroom", None),
            Self::Container { bytes } => ("container", Some(bytes)),
            Self::Machine { bytes } => ("machine", Some(bytes)),
            Self::Kernel => ("kernel", None),
            Self::Process => ("process", None),
            Self::Arena { bytes } => ("arena", Some(bytes)),
            Self::FileSize { bytes } => ("file_size", Some(bytes)),
            Self::Objects { count } => ("objects", Some(count.into())),
            Self::Names { count } => ("names", Some(count.into())),
            Self::NameBytes { bytes } => ("name_bytes", Some(bytes)),
            Self::Holds { count } => ("holds", Some(count)),
            Self::Members { count } | Self::Fork { count } => ("members", Some(count as u64)),
        }
    }

    /// Whether giving back memory makes room under it.
    pub(crate) fn is_on_memory(self) -> bool {
        use Limit::*;
        matches!(self, Store { .. } | Tenant { .. } | Pool { .. } | Headroom | Kernel)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.kind {
            HolderKind::Process { pid, label } => write!(f, "pid {pid} ({label})")?,
            HolderKind::InTransit => f.write_str("in transit")?,
            HolderKind::Stored => f.write_str("named or inside other objects")?,
        }
        let plural = if self.objects == 1 { "" } else { "s" };
        write!(f, " {} in {} object{plural}", Size(self.bytes), self.objects)
    }
}
