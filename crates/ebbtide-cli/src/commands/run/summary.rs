//! The lines that end `run --summary`. They may hold any text.

use ebbtide::Size;
use ebbtide_meter::SlowSample;
use ebbtide_meter::route::Route;

use super::diagnosis::{Diagnosis, Profile, ratio};
use super::ledger::Count;
use super::report::{Report, reason};
use crate::wording::{counted, hit_rate, percent, seconds, tenths};

const LOADERS_SHOWN: usize = 8;
const SAMPLES_SHOWN: usize = 3;

pub(super) fn lines(report: &Report<'_>) -> Vec<String> {
    let mut lines = vec![match report.carried.bytes {
        0 => "carried nothing: no large array or tensor went through a queue into the store".into(),
        _ => format!("carried {}", count_text(report.carried)),
    }];
    if let Some(peak_bytes) = report.stats.as_ref().map(|s| s.peak_bytes).filter(|b| *b > 0) {
        let warm = |share: f64| format!("; {}% served warm", (100.0 * share).floor());
        let warm = report.warm_share().map(warm).unwrap_or_default();
        lines.push(format!("peak memory {}{warm}", Size(peak_bytes)));
    }
    lines.extend(cache_line(report));
    lines.extend(report.other_routes.iter().map(|(route, count)| {
        let way =
            if matches!(route, Route::Bypass(_)) { "missed the store" } else { "took the pipe" };
        format!("{} {way}: {}", count_text(*count), reason(route))
    }));
    lines.extend(report.notices.iter().cloned());
    let groups = by_name(&report.loaders);
    lines.extend(groups.iter().take(LOADERS_SHOWN).flat_map(|ranks| loader_lines(ranks)));
    if let Some(more @ 1..) = groups.len().checked_sub(LOADERS_SHOWN) {
        lines.push(format!("and {more} more loaders, which --report lists"));
    }
    lines
}

fn cache_line(report: &Report<'_>) -> Option<String> {
    let stats = report.cache_stats()?;
    let whose = if report.shared_stats.is_some() { ", for all jobs of this store" } else { "" };
    let (rate, peak) = (hit_rate(stats)?, Size(stats.cached_peak_bytes));
    let (hits, misses) = (stats.cache_hits, stats.cache_misses);
    Some(format!("cached up to {peak}; hit rate {rate}: {hits} hits, {misses} misses{whose}"))
}

fn count_text(Count { batches, bytes }: Count) -> String {
    format!("{}, {}", batches_text(batches), Size(bytes))
}

fn batches_text(count: u64) -> String {
    counted(count.try_into().unwrap_or(usize::MAX), "batch", "batches")
}

/// Each loader's ranks, with the loader that was waited for longest first.
fn by_name(loaders: &[Diagnosis]) -> Vec<Vec<&Diagnosis>> {
    let mut sorted: Vec<_> = loaders.iter().collect();
    sorted.sort_by_key(|loader| (&loader.profile.label.name, loader.profile.label.rank));
    let groups = sorted.chunk_by(|a, b| a.profile.label.name == b.profile.label.name);
    let mut groups: Vec<_> = groups.map(<[_]>::to_vec).collect();
    let waited = |ranks: &[&Diagnosis]| ranks.iter().map(|rank| rank.profile.waited).sum::<f64>();
    groups.sort_by(|a, b| waited(b).total_cmp(&waited(a)));
    groups
}

/// In full for the rank that waited most.
fn loader_lines(ranks: &[&Diagnosis]) -> Vec<String> {
    let share = |rank: &Diagnosis| rank.profile.wait_share();
    let Some(worst) = ranks.iter().max_by(|a, b| share(a).total_cmp(&share(b))) else {
        return Vec::new();
    };
    let (profile, has_ranks) = (&worst.profile, ranks.len() > 1);
    let rank = if has_ranks { format!(", rank {}", profile.label.rank) } else { String::new() };
    let heading = format!(
        "{}{rank}: waited {} of {}, for {}",
        profile.label.name,
        percent(profile.wait_share()),
        seconds(profile.looped),
        batches_text(profile.batches)
    );
    let each = |rank: &&Diagnosis| format!("{}: {}", rank.profile.label.rank, percent(share(rank)));
    let shares =
        format!("waits by rank: {}", ranks.iter().map(each).collect::<Vec<_>>().join(", "));
    let memory = ranks.iter().filter_map(|rank| rank.memory.as_ref()).max_by_key(|it| it.bytes);
    let details = [
        has_ranks.then_some(shares),
        work_line(profile),
        samples_line(profile),
        Some(worst.advice.clone()),
        memory.map(|finding| finding.advice.clone()),
    ];
    let details = details.into_iter().flatten().map(|line| format!("  {line}"));
    std::iter::once(heading).chain(details).collect()
}

fn work_line(profile: &Profile) -> Option<String> {
    let times = profile.workers;
    let [starting, loading, collating, sending, idle] =
        [times.starting, times.loading, times.collating, times.sending, times.idle]
            .map(|time| percent(ratio(time, times.all())));
    (times.busy() > 0.0).then(|| match profile.label.workers as usize {
        0 => format!("no workers: loading {loading}, collating {collating}"),
        count => format!(
            "{}: starting {starting}, loading {loading}, collating {collating}, sending {sending}, \
             idle {idle}; {} of CPU, or {} of {} cores; grew by {}",
            counted(count, "worker", "workers"),
            seconds(profile.worker_cpu),
            tenths(ratio(profile.worker_cpu, profile.looped)),
            tenths(profile.label.cores),
            Size(profile.growth.bytes())
        ),
    })
}

fn samples_line(profile: &Profile) -> Option<String> {
    let spell = |SlowSample { index, time, samples }: &SlowSample| {
        let what = if *samples > 1 { "the batch from " } else { "" };
        format!("{what}{index} ({})", seconds(*time as f64 / 1e9))
    };
    let slowest: Vec<_> = profile.slow_samples.iter().take(SAMPLES_SHOWN).map(spell).collect();
    // Grain's threads load side by side, and a batch does not say how many samples it has.
    let has_mean = profile.label.framework != "grain";
    let mean = has_mean.then(|| format!("; the mean is {}", seconds(profile.sample_time)));
    (!slowest.is_empty())
        .then(|| format!("slowest samples: {}{}", slowest.join(", "), mean.unwrap_or_default()))
}
