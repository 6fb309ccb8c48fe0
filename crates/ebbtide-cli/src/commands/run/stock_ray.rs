//! Notes for the summary how much the job's Ray nodes hold, if they cannot give it back.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ebbtide::Size;
use ebbtide::internal::RUN_VARIABLE;

use crate::survey::ray;

/// Has a raylet return its memory, and says with which retention.
pub(super) const RAY_VARIABLE: &str = "EBBTIDE_RAY";
const NOTABLE_BYTES: u64 = 64 << 20;
const INTERVAL: Duration = Duration::from_secs(1);

/// The raylets have usually gone by the time of the summary, so a thread looks meanwhile.
pub(super) struct StockRay {
    peak_bytes: Arc<AtomicU64>,
}

impl StockRay {
    /// `run` is the value of that variable that the job's processes inherit.
    pub(super) fn watch(run: &str) -> Self {
        let (peak_bytes, mark) = (Arc::<AtomicU64>::default(), format!("{RUN_VARIABLE}={run}"));
        let peak = Arc::clone(&peak_bytes);
        let _ = std::thread::Builder::new().spawn(move || {
            loop {
                peak.fetch_max(held_bytes(&mark), Relaxed);
                std::thread::sleep(INTERVAL);
            }
        });
        Self { peak_bytes }
    }

    pub(super) fn advice(&self) -> Option<String> {
        let bytes = self.peak_bytes.load(Relaxed);
        (bytes >= NOTABLE_BYTES).then(|| {
            format!(
                "Ray's object store grew to {}, and keeps its peak when idle. `ebbtide run --ray` \
                 makes it give that back.",
                Size(bytes)
            )
        })
    }
}

fn held_bytes(mark: &str) -> u64 {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let is_stock_and_ours = |pid: &u32| {
        let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
        let variables = || environment.split(|byte| *byte == 0);
        let flag = format!("{RAY_VARIABLE}=");
        variables().any(|variable| variable == mark.as_bytes())
            && !variables().any(|variable| variable.starts_with(flag.as_bytes()))
    };
    let raylets = pids.filter(|pid| ray::is_raylet(*pid)).filter(is_stock_and_ours);
    raylets.filter_map(ray::backed_bytes).sum()
}
