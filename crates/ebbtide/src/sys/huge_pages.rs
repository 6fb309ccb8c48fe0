//! What this kernel does about huge pages in shared memory.

use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::page_bytes;

pub(crate) const HUGE_PAGE_BYTES: u64 = 2 << 20;
const SETTINGS: &str = "/sys/kernel/mm/transparent_hugepage";

static CAN_COLLAPSE: Fact = Fact::unknown();
static ARE_IMPOSED: Fact = Fact::unknown();

/// Not a `OnceLock`, which a fork could leave locked for ever.
struct Fact(AtomicU8);

impl Fact {
    const fn unknown() -> Self {
        Self(AtomicU8::new(0))
    }

    fn get(&self) -> Option<bool> {
        self.0.load(Relaxed).checked_sub(1).map(|value| value == 1)
    }

    fn set(&self, value: bool) -> bool {
        self.0.store(1 + u8::from(value), Relaxed);
        value
    }
}

pub(crate) fn huge_pages_may_work() -> bool {
    page_bytes() == 4096 && CAN_COLLAPSE.get() != Some(false)
}

/// `EINVAL` is both the answer of a kernel that cannot collapse and that of one that met a busy
/// page, so it is final only if nothing has worked yet.
pub(super) fn note_collapse(errno: Option<i32>) {
    match errno {
        None => _ = CAN_COLLAPSE.set(true),
        Some(libc::EINVAL | libc::ENOSYS | libc::EPERM) if CAN_COLLAPSE.get().is_none() => {
            CAN_COLLAPSE.set(false);
        }
        Some(_) => {}
    }
}

/// Whether the host has the kernel back a huge page for any touch, and fill in punched holes,
/// unless a mapping opts out. That would take memory that no books know of. Before Linux 6.7, a
/// huge page that appears across the edge of a running punch can also be thrown away whole.
pub(super) fn are_imposed() -> bool {
    ARE_IMPOSED.get().unwrap_or_else(|| {
        // From Linux 6.11, each size of page has a directory with a setting of its own.
        let sizes = std::fs::read_dir(SETTINGS).into_iter().flatten().flatten();
        let mut directories = sizes.map(|entry| entry.path()).chain([SETTINGS.into()]);
        ARE_IMPOSED.set(directories.any(|directory| imposes(&directory)))
    })
}

fn imposes(directory: &Path) -> bool {
    let setting = std::fs::read_to_string(directory.join("shmem_enabled")).unwrap_or_default();
    ["[always]", "[within_size]", "[force]"].iter().any(|choice| setting.contains(choice))
}
