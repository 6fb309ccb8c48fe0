//! Entries that all members find by key, and that go when their memory is wanted.
//!
//! Members append entries to *chunks*, and keep the index themselves, in chunks too. So a hit makes
//! no system call, and a miss asks the keeper only for a new chunk, which is granted or refused at
//! once. There is no lock, and the keeper may shed any chunk at any time.

mod chunk;
mod handle;
mod index;
mod relief;

pub use chunk::Key;
pub use handle::{Admitted, Cache, EntryDraft, Note};
