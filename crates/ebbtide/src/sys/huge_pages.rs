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

    /// `EINVAL` is both the answer of a kernel that lacks a call and that of one that met a busy
    /// page, so it is final only if nothing has worked yet.
    fn learn_from(&self, errno: Option<i32>) {
        match errno {
            None => _ = self.set(true),
            Some(libc::EINVAL | libc::ENOSYS | libc::EPERM) if self.get().is_none() => {
                self.set(false);
            }
            Some(_) => {}
        }
    }
}

pub(crate) fn huge_pages_may_work() -> bool {
    page_bytes() == 4096 && CAN_COLLAPSE.get() != Some(false)
}

pub(super) fn note_collapse(errno: Option<i32>) {
    CAN_COLLAPSE.learn_from(errno);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn after(answers: &[Option<i32>]) -> Option<bool> {
        let fact = Fact::unknown();
        answers.iter().for_each(|errno| fact.learn_from(*errno));
        fact.get()
    }

    #[test]
    fn only_a_first_refusal_turns_huge_pages_off() {
        assert_eq!(after(&[Some(libc::ENOMEM), Some(libc::EAGAIN)]), None);
        assert_eq!(after(&[Some(libc::ENOMEM), Some(libc::EINVAL)]), Some(false));
        assert_eq!(after(&[None, Some(libc::EINVAL)]), Some(true));
    }
}
