//! The pages of `top`, as lines that are safe for a terminal.

use std::cmp::Reverse;
use std::time::Duration;

use ebbtide::{Size, Stats};

use super::{listed, memory};
use crate::survey::loaders::LiveLoader;
use crate::survey::ray::RayStore;
use crate::survey::{SeenStore, Survey};
use crate::wording::{brief, hit_rate, percent, roughly, shown};

const COMMAND_CHARS: usize = 200;

#[derive(Clone, Copy)]
pub(crate) enum Page {
    Memory,
    Processes,
    Objects,
}

impl Page {
    pub(crate) const ALL: [Self; 3] = [Self::Memory, Self::Processes, Self::Objects];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Processes => "processes",
            Self::Objects => "objects",
        }
    }

    pub(crate) fn lines(self, survey: &Survey, census_age: Duration) -> Vec<String> {
        match self {
            Self::Memory => {
                let heading = vec![
                    String::new(),
                    format!("The machine, as scanned {} ago", roughly(census_age)),
                ];
                let above = [stores(survey), ray_stores(survey), loaders(survey)].concat();
                [above, heading, memory::table(survey)].concat()
            }
            Self::Processes => [processes(survey), troubles(survey)].concat(),
            Self::Objects => [objects(survey), troubles(survey)].concat(),
        }
    }
}

/// The stores that answer, each with the number by which the pages refer to it.
fn answering(survey: &Survey) -> impl Iterator<Item = (String, &SeenStore, &Stats)> {
    let stores = survey.followed().filter_map(|store| Some((store, store.stats.as_ref().ok()?)));
    stores
        .zip(1..)
        .map(|((store, stats), at)| (format!("{at} {}", shown(&stats.tenant)), store, stats))
}

fn stores(survey: &Survey) -> Vec<String> {
    let row = |(tenant, store, stats): (String, &SeenStore, &Stats)| {
        let [live, warm, backed, limit] =
            [stats.live_bytes, stats.warm_bytes, stats.backed_bytes, stats.limit_bytes].map(size);
        [
            tenant,
            live,
            warm,
            backed,
            limit,
            stats.objects.to_string(),
            size(stats.spilled_bytes),
            size(stats.pinned_bytes),
            shown(&store.socket),
        ]
    };
    let heading =
        ["TENANT", "LIVE", "WARM", "BACKED", "LIMIT", "OBJECTS", "SPILLED", "PINNED", "STORE"];
    let rows: Vec<_> = answering(survey).map(row).collect();
    let lines =
        if rows.is_empty() { vec!["No store answers.".into()] } else { align(heading, 7, rows) };
    [lines, caches(survey), contention(survey), troubles(survey)].concat()
}

/// Only for the stores that have had one.
fn caches(survey: &Survey) -> Vec<String> {
    let row = |(tenant, _, stats): (String, &SeenStore, &Stats)| {
        let [hits, misses] = [stats.cache_hits, stats.cache_misses].map(|count| count.to_string());
        Some([tenant, size(stats.cached_bytes), hits, misses, hit_rate(stats)?])
    };
    let rows: Vec<_> = answering(survey).filter_map(row).collect();
    let heading = ["TENANT", "CACHED", "HITS", "MISSES", "HIT RATE"];
    if rows.is_empty() {
        Vec::new()
    } else {
        [vec![String::new()], align(heading, 4, rows)].concat()
    }
}

/// A table of its own, since most stores have nothing to show in it.
fn contention(survey: &Survey) -> Vec<String> {
    let row = |(tenant, _, stats): (String, &SeenStore, &Stats)| {
        let counts = [stats.waiters, stats.refusals, stats.spill_errors];
        let [waiting, refused, spill_errors] = counts.map(|count| count.to_string());
        let row = [tenant, size(stats.reserve_bytes), waiting, refused, spill_errors];
        (stats.reserve_bytes > 0 || counts != [0; 3]).then_some(row)
    };
    let rows: Vec<_> = answering(survey).filter_map(row).collect();
    let heading = ["TENANT", "RESERVE", "WAITING", "REFUSED", "SPILL ERRORS"];
    if rows.is_empty() {
        Vec::new()
    } else {
        [vec![String::new()], align(heading, 4, rows)].concat()
    }
}

fn ray_stores(survey: &Survey) -> Vec<String> {
    let row = |RayStore { raylet_pid, live_bytes, warm_bytes, returned_bytes }| {
        let [live, warm, backed, returned] =
            [live_bytes, warm_bytes, live_bytes + warm_bytes, returned_bytes].map(size);
        [raylet_pid.to_string(), live, warm, backed, returned]
    };
    let rows: Vec<_> = RayStore::all(&survey.census).into_iter().map(row).collect();
    if rows.is_empty() {
        return Vec::new();
    }
    [vec![String::new()], align(["RAYLET", "LIVE", "WARM", "BACKED", "RETURNED"], 4, rows)].concat()
}

fn loaders(survey: &Survey) -> Vec<String> {
    let row = |loader: &LiveLoader| {
        let waiting = loader.wait_share.map_or("idle".into(), percent);
        let [rank, workers, pid] = [loader.rank, loader.workers, loader.pid].map(|n| n.to_string());
        [pid, rank, waiting, loader.batches.to_string(), workers, shown(&loader.name)]
    };
    let rows: Vec<_> = survey.loaders.known.iter().map(row).collect();
    let heading = ["TRAINER", "RANK", "WAITING", "BATCHES", "WORKERS", "LOADER"];
    let table = (!rows.is_empty()).then(|| [vec![String::new()], align(heading, 4, rows)].concat());
    table.into_iter().flatten().chain(survey.loaders.omission()).collect()
}

fn troubles(survey: &Survey) -> Vec<String> {
    let line = |store: &SeenStore| {
        Some(format!("{}: {}", shown(&store.socket), shown(store.trouble()?.to_string())))
    };
    survey.followed().filter_map(line).collect()
}

fn processes(survey: &Survey) -> Vec<String> {
    let mut rows = Vec::new();
    for (tenant, store, _) in answering(survey) {
        for member in store.members() {
            let command = survey.member(store, member.pid).map(|p| brief(p, COMMAND_CHARS));
            let (pid, objects) = (member.pid.to_string(), member.objects.to_string());
            let row =
                [tenant.clone(), pid, size(member.bytes), objects, command.unwrap_or_default()];
            rows.push((member.bytes, row));
        }
    }
    align(["TENANT", "PID", "HOLDS", "OBJECTS", "COMMAND"], 3, largest_first(rows))
}

fn objects(survey: &Survey) -> Vec<String> {
    let (mut rows, mut omissions) = (Vec::new(), Vec::new());
    for (tenant, store, _) in answering(survey) {
        for object in store.objects() {
            let row = [
                tenant.clone(),
                size(object.bytes),
                roughly(object.age),
                object.creator_pid.to_string(),
                listed::place(object).into(),
                listed::holders(object),
                listed::name(object),
                listed::origin(object),
            ];
            rows.push((object.bytes, row));
        }
        omissions.extend(listed::omission(store).map(|what| format!("{tenant}: {what}")));
    }
    let heading = ["TENANT", "SIZE", "AGE", "CREATOR", "IN", "HOLDERS", "NAME", "ORIGIN"];
    [align(heading, 3, largest_first(rows)), omissions].concat()
}

fn size(bytes: u64) -> String {
    Size(bytes).to_string()
}

fn largest_first<T>(mut rows: Vec<(u64, T)>) -> Vec<T> {
    rows.sort_by_key(|(bytes, _)| Reverse(*bytes));
    rows.into_iter().map(|(_, row)| row).collect()
}

/// The `figures` columns after the first are set to the right.
fn align<const N: usize>(
    heading: [&str; N],
    figures: usize,
    rows: Vec<[String; N]>,
) -> Vec<String> {
    /// A longer cell pushes the rest of its own row along, and no other.
    const WIDEST: usize = 32;
    let rows: Vec<_> = std::iter::once(heading.map(String::from)).chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count().min(WIDEST)).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
            match (1..=figures).contains(&column) {
                true => format!("{cell:>width$}  "),
                false => format!("{cell:<width$}  "),
            }
        });
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect()
}
