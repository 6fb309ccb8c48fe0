//! What this kernel really does with a sparse memory file.

use std::os::fd::AsFd;

use rustix::io::Errno;

use super::{backed_bytes, page_bytes, punch};

/// Linux has both. gVisor has neither.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Abilities {
    /// Whether `st_blocks` counts the pages that are backed, rather than the file's whole size.
    pub counts_pages: bool,
    pub punches_holes: bool,
}

impl Abilities {
    pub(crate) const ALL: Self = Self { counts_pages: true, punches_holes: true };

    /// `file` is a memory file that has a size, and has never been touched. A failure that may
    /// pass says nothing against the kernel.
    pub(crate) fn probe(file: impl AsFd) -> Self {
        let refusal = punch(&file, &(0..page_bytes())).err().and_then(|e| Errno::from_io_error(&e));
        let is_lacking =
            |errno| [Errno::OPNOTSUPP, Errno::NOSYS, Errno::INVAL, Errno::PERM].contains(&errno);
        Self {
            counts_pages: !backed_bytes(&file).is_ok_and(|bytes| bytes > 0),
            punches_holes: !refusal.is_some_and(is_lacking),
        }
    }
}
