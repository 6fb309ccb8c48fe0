//! The room under one limit.

pub(crate) const MIB: u64 = 1 << 20;

/// The room left under whichever limit is nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Headroom {
    /// What may still be allocated, less a safety margin. Page cache counts as free.
    pub free_bytes: u64,
    /// The size of that limit.
    pub capacity_bytes: u64,
    /// Whether that limit is a cgroup's, as opposed to the machine's.
    pub in_cgroup: bool,
}

impl Headroom {
    pub(crate) const UNKNOWN: Self =
        Self { free_bytes: 1 << 40, capacity_bytes: 1 << 40, in_cgroup: false };

    pub(crate) fn less_margin(available_bytes: u64, capacity_bytes: u64, in_cgroup: bool) -> Self {
        let margin_bytes = (capacity_bytes / 20).clamp(32 * MIB, 1024 * MIB);
        let free_bytes = available_bytes.min(capacity_bytes).saturating_sub(margin_bytes);
        Self { free_bytes, capacity_bytes, in_cgroup }
    }
}
