//! A shared-memory object store for multi-process data pipelines.
//!
//! A store lives in its own process, the keeper, and its members read and write objects in
//! shared memory. An object is freed when its last [`Ref`] or [`View`] is dropped, in whichever
//! process and however that process ends.
//!
//! ```no_run
//! let store = ebbtide::Store::connect()?;
//!
//! let mut draft = store.create(5)?;
//! draft.copy_from_slice(b"hello");
//! let greeting = draft.seal()?;
//!
//! assert_eq!(&*store.get(&greeting)?, b"hello");
//! store.set_name("greeting", &greeting, None)?;
//! # Ok::<(), ebbtide::Error>(())
//! ```
//!
//! The crate logs through [`tracing`]. A program with no subscriber of its own calls
//! [`init_logging`], which follows `EBBTIDE_LOG` and is safe in a process that forks.

#![cfg_attr(all(test, loom), allow(dead_code, unused_imports))]

#[cfg(not(all(target_os = "linux", target_pointer_width = "64", target_endian = "little")))]
compile_error!("ebbtide runs on 64-bit little-endian Linux only");

// The model checks shrink the table to a size that the rest of the crate cannot work with.
#[cfg(not(all(test, loom)))]
mod client;
mod deadline;
mod error;
mod excerpt;
#[cfg(not(all(test, loom)))]
mod format;
mod full;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub mod fuzzing;
mod guards;
#[cfg(not(all(test, loom)))]
mod keeper;
mod logging;
#[cfg(not(all(test, loom)))]
mod protocol;
mod size;
mod sys;
mod table;
mod units;

pub use error::{Error, Result};
pub use full::{DiskFault, Full, Holder, HolderKind, Limit};
pub use logging::init_logging;
pub use size::Size;
pub use units::Retain;
#[cfg(not(all(test, loom)))]
pub use {
    client::{Draft, Queue, Ref, Store, View},
    format::Array,
    keeper::Config,
    protocol::{NamedObject, Stats},
};

/// What the command and the Python bindings are built from. It changes without notice.
///
/// | To | Use |
/// | --- | --- |
/// | Become a member | [`Job::connect`], [`open_session`], or [`reach`] with another's [`Locator`] |
/// | Write an object | [`RawDraft`] with a [`Layout`], [`put_small`], or the [`Heap`] |
/// | Read one | [`Object`], and [`Writable`] or [`Pin`] over it |
/// | Send one | A [`Scope`] issues a [`Ticket`] |
/// | Name one | [`Names`], [`NameLock`] |
/// | Keep what can be made again | A [`Cache`] |
/// | Ask about a store | [`Reports`] as a member; [`observe`] and [`Admin`] from outside |
/// | Keep a store | [`Server`], [`Node`], [`become_private_keeper`] |
///
/// Whatever may wait takes a [`Deadline`].
#[cfg(not(all(test, loom)))]
#[doc(hidden)]
pub mod internal {
    pub use crate::client::{
        Admin, Admitted, Awaited, Cache, EntryDraft, Heap, JOB_VARIABLE, Job, Key, Launcher,
        Locator, NameLock, Names, Note, Object, Pin, RUN_VARIABLE, RawDraft, Reports,
        SOCKET_VARIABLE, Scope, Session, Ticket, Writable, Writer, find_session, observe,
        observe_inventory, observe_stats, open_session, put_small, reach, report_attachment,
    };
    pub use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
    pub use crate::excerpt::excerpt;
    pub use crate::format::{ArrayHeader, Contents, Layout};
    pub use crate::keeper::{Node, Server, become_private_keeper};
    pub use crate::logging::SERVER_LOG;
    pub use crate::protocol::{
        Address, CacheSize, Ending, Inventory, ListedMember, ListedObject, NodeConfig, Quota,
        RunningNode, SpillConfig, TenantConfig, check_name,
    };
    pub use crate::sys::process::{ProcessId, run_detached};
    pub use crate::sys::{FileMapping, for_each_shared_mapping};
    pub use crate::sys::{copy_into_object, copy_through_kernel, kernel_counts_pages, page_bytes};
    pub use crate::table::{ObjectId, Stay};
    pub use crate::units::{parse_disk_size, parse_duration};
}
