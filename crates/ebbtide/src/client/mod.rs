//! A member's side of a store. It has no thread and no runtime, so it survives `fork`.

mod admin;
mod allocation;
mod block;
mod cache;
mod draft;
mod exposure;
mod guest;
mod launch;
mod name_lock;
mod names;
mod pin;
mod queue;
mod reference;
mod reports;
mod scope;
mod session;
mod store;
mod ticket;
mod view;
mod writable;

pub use admin::Admin;
pub use allocation::Heap;
pub use cache::{Admitted, Cache, EntryDraft, Key, Note};
pub use draft::{Draft, RawDraft, Writer, put_small};
pub use launch::{Launcher, open_session, report_attachment};
pub use name_lock::{Awaited, NameLock};
pub use names::Names;
pub use pin::Pin;
pub use queue::Queue;
pub use reference::Ref;
pub use reports::{Reports, observe, observe_inventory, observe_stats};
pub use scope::Scope;
pub use session::{
    JOB_VARIABLE, Job, Locator, RUN_VARIABLE, SOCKET_VARIABLE, Session, find_session, reach,
};
pub use store::Store;
pub use ticket::Ticket;
pub use view::{Object, View};
pub use writable::Writable;
