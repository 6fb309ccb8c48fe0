//! Why a loader's workers, or the process that reads it, grew.

use ebbtide::Size;
use ebbtide_meter::Figure::*;
use ebbtide_meter::Figures;
use serde::Serialize;

use super::profile::Profile;
use crate::wording::counted;

/// Less growth than this, in all, is not worth a word.
const NOTABLE_BYTES: u64 = 64 << 20;
/// The same for each worker, of which there may be many.
const NOTABLE_BYTES_EACH: u64 = 24 << 20;
/// A trainer's heap also grows as its libraries warm up.
const NOTABLE_TRAINER_BYTES: u64 = 256 << 20;
/// With fewer batches, growth cannot be told from warming up.
const FEWEST_BATCHES: u64 = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Cause {
    CopiedDataset,
    WorkerLeak,
    KeptBatches,
    TrainerLeak,
}

pub(crate) struct Finding {
    pub cause: Cause,
    pub bytes: u64,
    pub attribute: Option<String>,
    pub advice: String,
}

/// The most of the store that a process was seen to hold.
#[derive(Clone, Copy, Default)]
pub(crate) struct Holding {
    pub bytes: u64,
    pub at: u64,
}

/// The largest cause.
pub(super) fn explain(loader: &Profile, all: &[Profile], held: Holding) -> Option<Finding> {
    let kept = kept_batches(loader, all, held);
    let findings = [copies(loader), worker_leak(loader), kept, trainer_leak(loader)];
    findings.into_iter().flatten().max_by_key(|finding| finding.bytes)
}

fn is_notable(bytes: u64, workers: u64) -> bool {
    bytes >= NOTABLE_BYTES.max(workers * NOTABLE_BYTES_EACH)
}

/// Whether growth went on, as opposed to a buffer that filled, or a heap that made room for one sample.
fn is_steady(figures: &Figures, processes: u64) -> bool {
    figures[Batches] >= FEWEST_BATCHES * processes
        && figures[LateGrownBytes] >= figures[GrownBytes] / 3
        && figures[JumpBytes] <= figures[GrownBytes] / 20 * 9
}

/// The data set's attribute, if it accounts for a fair part of `bytes`.
fn suspect(loader: &Profile, bytes: u64) -> Option<String> {
    let growth = &loader.growth;
    (growth.sums[SuspectBytes] >= bytes / 8).then(|| growth.suspect.clone())
}

fn workers_text(loader: &Profile) -> String {
    counted(usize::try_from(loader.growth.workers).unwrap_or(usize::MAX), "worker", "workers")
}

fn copies(loader: &Profile) -> Option<Finding> {
    let bytes = loader.growth.sums[CopiedBytes];
    is_notable(bytes, loader.growth.workers).then(|| {
        let attribute = suspect(loader, bytes);
        let cause = match &attribute {
            Some(name) => format!("The likely cause is {name}: keep it in an ebbtide.SharedList"),
            None => "No attribute of the data set explains it: look for a large global list or \
                     dict, and keep that in an ebbtide.SharedList"
                .into(),
        };
        let (workers, size) = (workers_text(loader), Size(bytes));
        let advice = format!(
            "{workers} copied {size} of the trainer's memory, as reading Python objects does after \
             a fork. {cause}."
        );
        Finding { cause: Cause::CopiedDataset, bytes, attribute, advice }
    })
}

fn worker_leak(loader: &Profile) -> Option<Finding> {
    let (figures, workers) = (&loader.growth.sums, loader.growth.workers);
    let bytes = figures[GrownBytes];
    (is_notable(bytes, workers) && is_steady(figures, workers)).then(|| {
        let attribute = suspect(loader, bytes);
        let place =
            attribute.as_ref().map_or(String::new(), |name| format!(", probably in {name}"));
        let (workers, size) = (workers_text(loader), Size(bytes));
        let advice = format!(
            "{workers} gained {size} of new memory, batch after batch: the data set's code has a \
             leak or a cache with no bound{place}."
        );
        Finding { cause: Cause::WorkerLeak, bytes, attribute, advice }
    })
}

fn kept_batches(
    loader: &Profile,
    all: &[Profile],
    Holding { bytes, at }: Holding,
) -> Option<Finding> {
    // The loaders that the process was reading then, or had read last.
    let begun = || all.iter().filter(|other| other.pid == loader.pid && other.period.0 <= at);
    let until = begun().map(|other| other.period.1).max()?.min(at);
    let active = || begun().filter(|other| other.period.1 >= until);
    let main = active().max_by_key(|other| other.batches.saturating_mul(other.batch_bytes))?;
    let in_flight = |it: &Profile| it.batch_bytes.saturating_mul(u64::from(it.label.prefetch) + 4);
    let usual_bytes = active().map(in_flight).fold(0, u64::saturating_add);
    let batches = bytes.checked_div(loader.batch_bytes)?;
    (std::ptr::eq(main, loader) && bytes >= NOTABLE_BYTES.max(usual_bytes)).then(|| {
        let advice = format!(
            "The trainer keeps batches: it held {} of the store, or about {batches} of them. Drop \
             each after its step, and clone any slice that has to stay.",
            Size(bytes)
        );
        Finding { cause: Cause::KeptBatches, bytes, attribute: None, advice }
    })
}

fn trainer_leak(loader: &Profile) -> Option<Finding> {
    let bytes = loader.trainer_figures[GrownBytes];
    (bytes >= NOTABLE_TRAINER_BYTES && is_steady(&loader.trainer_figures, 1)).then(|| {
        let advice = format!(
            "The trainer's own heap gained {}, batch after batch. Look for what the loop keeps, \
             such as batches, outputs, or losses that were not detached.",
            Size(bytes)
        );
        Finding { cause: Cause::TrainerLeak, bytes, attribute: None, advice }
    })
}
