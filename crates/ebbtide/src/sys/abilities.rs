//! What this kernel really does with a sparse memory file.

use std::os::fd::AsFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::{backed_bytes, create_memfd, page_bytes, punch};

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

/// Whether a memory file's `st_blocks` tells what it takes, as far as can be found out.
pub fn kernel_counts_pages() -> bool {
    // A file beyond `ulimit -f` would raise a signal.
    let may_probe = getrlimit(Resource::Fsize).current.is_none_or(|bytes| bytes >= page_bytes());
    let file = may_probe.then(|| create_memfd("probe", page_bytes()).ok()).flatten();
    file.is_none_or(|file| Abilities::probe(file).counts_pages)
}
