//! The figure that each familiar tool shows, by its own formula.

use std::fmt;

use ebbtide::Size;
use ebbtide_census::{Census, Totals};

pub(crate) struct Reading {
    pub key: &'static str,
    pub tool: &'static str,
    pub used_bytes: u64,
    pub reason: String,
}

impl fmt::Display for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:<15}{:>9}  {}", self.tool, Size(self.used_bytes), self.reason)
    }
}

pub(crate) fn readings(census: &Census) -> Vec<Reading> {
    let machine = &census.machine.totals;
    let unavailable_bytes = census.machine.total_bytes.saturating_sub(census.available_bytes);
    let working_set = |totals: &Totals| totals.used.saturating_sub(totals.inactive_cache);
    let (whose, container) = match &census.cgroup {
        Some(cgroup) => ("cgroup", &cgroup.account.totals),
        None => ("machine", census.outermost_cgroup.as_ref().unwrap_or(machine)),
    };
    let (ray_bytes, for_ray) = match &census.outermost_cgroup {
        Some(top) => (working_set(top).saturating_sub(top.active_cache), top),
        None => (unavailable_bytes, machine),
    };
    let reading = |key, tool, used_bytes, reason| Reading { key, tool, used_bytes, reason };
    vec![
        reading(
            "free",
            "free",
            unavailable_bytes,
            format!(
                "total less available; its buff/cache includes {} of shared memory",
                Size(machine.shared)
            ),
        ),
        reading(
            "docker_stats",
            "docker stats",
            working_set(container),
            format!(
                "the {whose} less inactive cache, so with {} of active cache",
                Size(container.active_cache)
            ),
        ),
        reading(
            "kubectl_top",
            "kubectl top",
            working_set(container),
            "the same \"working set\", which also decides evictions".into(),
        ),
        reading(
            "ray_dashboard",
            "Ray dashboard",
            ray_bytes,
            format!(
                "includes {} of shared memory; its rows are only workers' RSS",
                Size(for_ray.shared)
            ),
        ),
        reading(
            "older_ray_dashboard",
            "  older Rays",
            ray_bytes.saturating_add(for_ray.active_cache),
            format!("2.9, for one, adds {} of active cache", Size(for_ray.active_cache)),
        ),
    ]
}
