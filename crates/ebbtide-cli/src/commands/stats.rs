//! `stats`.

use std::io::{self, Write};

use ebbtide::Size;
use ebbtide::internal::observe;
use serde_json::json;

use super::options::Query;
use crate::failure::Failure;
use crate::output::print_json;
use crate::wording::{hit_rate, inert};

pub(super) fn stats(Query { target, json }: Query) -> Result<(), Failure> {
    let stats = observe(&target.address()?)?;
    if json {
        return print_json(&json!(stats));
    }
    let backed = match stats.is_measured {
        true => "what the kernel has given it:",
        false => "an estimate, since this kernel's own figure is unknown:",
    };
    let warm = match stats.returns_memory {
        true => "free, kept for reuse; `ebbtide trim` returns it",
        false => "free, kept for reuse; this kernel cannot take it back",
    };
    let mut out = io::stdout().lock();
    for (label, bytes, meaning) in [
        ("limit", stats.limit_bytes, "the most that the store may hold"),
        ("reserve", stats.reserve_bytes, "what no other tenant can take"),
        ("backed", stats.backed_bytes, backed),
        ("  live", stats.live_bytes, "objects that something holds"),
        ("  slack", stats.slack_bytes, "the rest of their pages"),
        ("  warm", stats.warm_bytes, warm),
        ("  cached", stats.cached_bytes, "samples, given back when anything else needs the room"),
        ("  bookkeeping", stats.bookkeeping_bytes, "the shared table"),
        ("  returning", stats.returning_bytes, "on its way back to the kernel"),
        ("spilled", stats.spilled_bytes, "objects that are on disk"),
        ("pinned", stats.pinned_bytes, "live or warm, and registered with a GPU"),
        ("peak", stats.peak_bytes, "the most that its objects have taken"),
    ] {
        writeln!(out, "{label:<14}{:>11}  {meaning}", Size(bytes))?;
    }
    for (label, count) in [
        ("objects", stats.objects),
        ("names", stats.names),
        ("processes", stats.members),
        ("waiting", stats.waiters),
        ("refusals", stats.refusals),
        ("spill errors", stats.spill_errors),
    ] {
        writeln!(out, "{label:<14}{count:>11}")?;
    }
    if let Some(rate) = hit_rate(&stats) {
        let (hits, misses) = (stats.cache_hits, stats.cache_misses);
        writeln!(out, "{:<14}{rate:>11}  of its caches: {hits} hits, {misses} misses", "hit rate")?;
    }
    Ok(writeln!(out, "{:<14}{:>11}", "tenant", inert(&stats.tenant))?)
}
