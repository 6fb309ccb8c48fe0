//! The boundary with the kernel.

mod abilities;
pub(crate) mod access;
mod bell;
mod copy;
mod descriptor;
mod file;
pub(crate) mod futex;
pub(crate) mod heap;
mod huge_pages;
mod mapping;
mod pages;
mod presence;
pub mod process;
mod shared_mappings;
pub(crate) mod socket;
mod spill_file;
mod words;

pub(crate) use abilities::Abilities;
pub use abilities::kernel_counts_pages;
pub(crate) use bell::Bell;
pub use copy::{copy_into_object, copy_through_kernel};
pub(crate) use descriptor::{CheckedFd, FileId, open_file_of, read_exact_at};
pub(crate) use file::{backed_bytes, create_memfd, has_data, punch};
pub(crate) use huge_pages::{HUGE_PAGE_BYTES, huge_pages_may_work};
pub(crate) use mapping::Mapping;
pub use pages::page_bytes;
pub(crate) use presence::{Presence, is_present};
pub use shared_mappings::{FileMapping, for_each_shared_mapping};
pub(crate) use spill_file::SpillFile;
pub(crate) use words::{GrowingWords, SharedWords, WordArray};

pub(crate) fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // Requests of up to 256 bytes are never cut short.
    let flags = rustix::rand::GetRandomFlags::empty();
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes[..], flags))?;
    Ok(bytes)
}
