//! Prometheus's text format. Every name and label here is a promise.

use std::fmt::Display;
use std::time::Duration;

use ebbtide::Stats;
use ebbtide_census::Category;

use crate::survey::Survey;
use crate::survey::loaders::LiveLoader;
use crate::survey::ray::RayStore;
use crate::wording::unicode;

type Figure = fn(&Stats) -> u64;

const STORE_METRICS: [(&str, &str, Figure); 18] = [
    ("limit_bytes", "The most that the tenant may hold.", |stats| stats.limit_bytes),
    ("reserve_bytes", "What no other tenant can take.", |stats| stats.reserve_bytes),
    ("backed_bytes", "What the kernel has given it.", |stats| stats.backed_bytes),
    ("live_bytes", "Objects that something holds.", |stats| stats.live_bytes),
    ("warm_bytes", "Free, and kept for reuse.", |stats| stats.warm_bytes),
    ("cached_bytes", "Held by caches.", |stats| stats.cached_bytes),
    ("cache_hits_total", "Samples that a cache had.", |stats| stats.cache_hits),
    ("cache_misses_total", "Samples that a cache did not have.", |stats| stats.cache_misses),
    ("spilled_bytes", "Objects on disk.", |stats| stats.spilled_bytes),
    ("pinned_bytes", "Blocks that are registered with a GPU.", |stats| stats.pinned_bytes),
    ("objects", "Objects that something holds.", |stats| stats.objects),
    ("names", "Names of objects.", |stats| stats.names),
    ("members", "Connected processes.", |stats| stats.members),
    ("waiters", "Calls that are waiting for room.", |stats| stats.waiters),
    ("refusals_total", "Calls that found no room, and clients turned away.", |stats| {
        stats.refusals
    }),
    ("spill_errors_total", "Failures of the spill file.", |stats| stats.spill_errors),
    ("grants_total", "Requests for blocks that reached the keeper.", |stats| stats.grants),
    ("cold_granted_bytes_total", "Memory that had to be newly backed.", |s| s.cold_granted_bytes),
];

type LoaderFigure = fn(&LiveLoader) -> Option<f64>;

const LOADER_METRICS: [(&str, &str, LoaderFigure); 4] = [
    ("wait_share", "The share of its loop that was waited, in the last 10 s.", |it| it.wait_share),
    ("wait_seconds_total", "Time that the program waited for it.", |it| Some(it.wait_seconds)),
    ("loop_seconds_total", "Time in the loop that reads it.", |it| Some(it.loop_seconds)),
    ("batches_total", "Batches that the program took.", |it| Some(it.batches as f64)),
];

pub(super) fn exposition(survey: &Survey, census_age: Duration) -> String {
    let mut text = String::new();
    for (name, help, figure) in STORE_METRICS {
        let samples = survey.followed().filter_map(|store| {
            let stats = store.stats.as_ref().ok()?;
            Some((
                labels([("tenant", &stats.tenant), ("socket", &unicode(&store.socket))]),
                figure(stats),
            ))
        });
        text += &family(&format!("store_{name}"), help, samples);
    }
    let answers =
        survey.followed().filter(|store| store.stats.is_ok() || store.trouble().is_some());
    let answers = answers.map(|store| {
        let tenant = store.last_stats.as_ref().map_or("", |stats| &stats.tenant);
        (
            labels([("tenant", tenant), ("socket", &unicode(&store.socket))]),
            u64::from(store.stats.is_ok()),
        )
    });
    text += &family("store_up", "Whether it answers. If not, it has no other figures.", answers);
    for (name, help, figure) in LOADER_METRICS {
        let samples = survey.loaders.known.iter().filter_map(|loader| {
            let [rank, pid] = [loader.rank, loader.pid].map(|number| number.to_string());
            let labels = labels([("loader", &loader.name), ("rank", &rank), ("pid", &pid)]);
            Some((labels, figure(loader)?))
        });
        text += &family(&format!("loader_{name}"), help, samples);
    }
    let samples = RayStore::all(&survey.census).into_iter().flat_map(|store| {
        let pid = store.raylet_pid.to_string();
        [("live", store.live_bytes), ("warm", store.warm_bytes), ("returned", store.returned_bytes)]
            .map(|(state, bytes)| (labels([("raylet", &pid), ("state", state)]), bytes))
    });
    text += &family("ray_store_bytes", "A Ray node's store. Live and warm are in memory.", samples);
    let age = std::iter::once((labels([("of", "memory_bytes")]), census_age.as_secs()));
    text += &family("age_seconds", "How old the scan behind a metric is.", age);
    let cgroup = survey.census.cgroup.as_ref().map(|cgroup| ("cgroup", &cgroup.account));
    let accounts = std::iter::once(("machine", &survey.census.machine)).chain(cgroup);
    let samples = accounts.flat_map(|(scope, account)| {
        Category::ALL.map(|category| {
            let labels = labels([("scope", scope), ("category", category.name())]);
            (labels, account.category_bytes(category))
        })
    });
    text + &family("memory_bytes", "Memory by category. Each scope sums to its total.", samples)
}

fn family(name: &str, help: &str, samples: impl Iterator<Item = (String, impl Display)>) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let samples = samples.map(|(labels, value)| format!("ebbtide_{name}{{{labels}}} {value}\n"));
    let samples: String = samples.collect();
    format!("# HELP ebbtide_{name} {help}\n# TYPE ebbtide_{name} {kind}\n{samples}")
}

fn labels<const N: usize>(pairs: [(&str, &str); N]) -> String {
    let escape = |value: &str| value.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    pairs.map(|(key, value)| format!("{key}=\"{}\"", escape(value))).join(",")
}
