//! From a ledger's figures to what limits each loader, why memory grew, and what to do.

mod memory;
mod profile;
mod speed;

use memory::Finding;
pub(super) use memory::Holding;
pub(super) use profile::{Profile, ratio};
use speed::Limit;

use super::ledger::Ledger;

pub(super) struct Diagnosis {
    pub profile: Profile,
    pub limit: Limit,
    pub advice: String,
    pub memory: Option<Finding>,
}

impl Diagnosis {
    /// For a job that has no cache, and waits for samples to be loaded.
    pub(super) fn suggest_caching(&mut self) {
        use Limit::*;
        let times = self.profile.workers;
        let waits = matches!(self.limit, Cores | TooFewWorkers | Storage | SlowRank);
        if waits && times.loading > times.busy() / 2.0 {
            self.advice +=
                " If each epoch decodes the same samples, ebbtide.cached does that once.";
        }
    }

    /// Speed and memory together, in one line.
    pub(super) fn all_advice(&self) -> String {
        let memory = self.memory.iter().map(|finding| finding.advice.as_str());
        Vec::from_iter(std::iter::once(self.advice.as_str()).chain(memory)).join(" ")
    }
}

pub(super) fn diagnose(ledger: &Ledger, most_held_by: impl Fn(u32) -> Holding) -> Vec<Diagnosis> {
    let profiles: Vec<_> = ledger.loaders.iter().map(Profile::of).collect();
    let diagnosis = |profile: &Profile| {
        let (limit, advice) = speed::advise(profile, &profiles);
        let memory = memory::explain(profile, &profiles, most_held_by(profile.pid));
        Diagnosis { profile: profile.clone(), limit, advice, memory }
    };
    profiles.iter().map(diagnosis).collect()
}
