//! A member's side of a store. It has no thread and no runtime, so it survives `fork`.

mod admin;
mod allocate;
mod draft;
mod fork;
mod holdings;
mod job;
mod link;
mod loan;
mod object;
mod origin;
mod pin;
mod pool;
mod queue;
mod requests;
mod restore;
mod session;
mod severance;
mod store;
mod ticket;
mod turn;
mod writable;

pub use admin::Admin;
pub use draft::{Draft, RawDraft};
pub use job::{JOB_VARIABLE, Job, Launcher, RUN_VARIABLE, SOCKET_VARIABLE, report_attachment};
pub use object::{Object, Ref, View};
pub use pin::Pin;
pub use queue::{Message, Queue};
pub use requests::{observe, observe_inventory, observe_stats};
pub use session::Session;
pub use store::Store;
pub use ticket::{Scope, Ticket};
pub use turn::Awaited;
pub use writable::Writable;
