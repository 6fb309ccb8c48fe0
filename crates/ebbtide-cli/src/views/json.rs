//! `explain --json` and `top --json`. Every field here is a promise.

use std::cmp::Reverse;

use ebbtide::Stats;
use ebbtide::internal::{ListedMember, ListedObject};
use ebbtide_census::{Account, Category, Item};
use serde_json::{Map, Value, json};

use super::text::blind_spots;
use crate::survey::ray::RayStore;
use crate::survey::tools::readings;
use crate::survey::{Survey, advice};
use crate::wording::unicode;

pub(crate) fn memory(survey: &Survey) -> Value {
    let census = &survey.census;
    let mut report = account(survey, &census.machine);
    report["cgroup"] = json!(census.cgroup.as_ref().map(|cgroup| {
        let mut report = account(survey, &cgroup.account);
        report["path"] = unicode(&cgroup.directory).into();
        report["limit_bytes"] = cgroup.limit_bytes.into();
        report
    }));
    let tools = readings(census).into_iter().map(|line| (line.key.into(), line.used_bytes.into()));
    report["used_according_to"] = Map::from_iter(tools).into();
    report["not_seen"] = blind_spots(census).into();
    report
}

fn account(survey: &Survey, account: &Account) -> Value {
    let mut entries: Vec<_> = account.entries().collect();
    entries.sort_by_key(|(_, bytes)| Reverse(*bytes));
    let (mut processes, mut segments) = (Vec::new(), Vec::new());
    for (item, bytes) in entries {
        match item {
            Item::Process(index) => {
                let process = &survey.census.processes[index];
                let command = unicode(&process.command);
                processes.push(json!({ "pid": process.pid, "command": command, "bytes": bytes }));
            }
            Item::Segment(index) => segments.push(segment(survey, index, bytes)),
            Item::Line(_) => {}
        }
    }
    let categories =
        Category::ALL.map(|kind| (kind.name().into(), account.category_bytes(kind).into()));
    json!({
        "total_bytes": account.total_bytes,
        "categories": Map::from_iter(categories),
        "swap_bytes": account.totals.swap.used_bytes,
        "segments": segments,
        "processes": processes,
    })
}

fn segment(survey: &Survey, index: usize, bytes: u64) -> Value {
    let segment = &survey.census.segments[index];
    let best =
        advice::free(survey, segment, bytes).into_iter().min_by_key(|way| Reverse(way.bytes));
    let mut entry = json!({
        "name": unicode(&segment.name),
        "kind": segment.kind.name(),
        "bytes": bytes,
        "pids": segment.pids,
        "free_with": best.as_ref().map(|way| &way.command),
        "frees_bytes": best.as_ref().filter(|way| !way.is_upper_bound).map(|way| way.bytes),
    });
    if let Some(tenants) = survey.stats_of(segment) {
        let sum = |figure: fn(&Stats) -> u64| {
            tenants.iter().map(|(_, stats)| figure(stats)).fold(0, u64::saturating_add)
        };
        entry["live_bytes"] = sum(|stats| stats.live_bytes).into();
        entry["warm_bytes"] = sum(|stats| stats.warm_bytes).into();
        entry["cached_bytes"] = sum(|stats| stats.cached_bytes).into();
        entry["spilled_bytes"] = sum(|stats| stats.spilled_bytes).into();
    }
    if let Some(store) = RayStore::of(segment) {
        let live_bytes = store.live_bytes.min(bytes);
        entry["live_bytes"] = live_bytes.into();
        entry["warm_bytes"] = (bytes - live_bytes).into();
        entry["returned_bytes"] = store.returned_bytes.into();
    }
    entry
}

pub(crate) fn stores(survey: &Survey) -> Value {
    let entries = survey.followed().filter_map(|store| {
        let stats = store.stats.as_ref().ok()?;
        let member = |member: &ListedMember| {
            json!({
                "pid": member.pid,
                "command": survey.member(store, member.pid).map(|process| unicode(&process.command)),
                "bytes": member.bytes,
                "objects": member.objects,
            })
        };
        Some(json!({
            "socket": unicode(&store.socket),
            "stats": stats,
            "members": Value::from_iter(store.members().iter().map(member)),
            "objects": Value::from_iter(store.objects().iter().map(object)),
        }))
    });
    entries.collect()
}

fn object(object: &ListedObject) -> Value {
    json!({
        "name": object.name,
        "is_cut": object.is_name_cut || object.has_more_holders,
        "bytes": object.bytes,
        "is_spilled": object.is_spilled,
        "age_seconds": object.age.as_secs_f64(),
        "creator_pid": object.creator_pid,
        "holder_pids": object.holder_pids,
        "origin": object.origin,
    })
}
