//! Ray's object stores, seen through their raylets' descriptors.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ebbtide_census::{Census, Kind, Segment};

/// Three little-endian words, from a raylet under `run --ray`: its store's inode, and its live and
/// returned bytes.
const FIGURES_NAME: &[u8] = b"/memfd:ebbtide-ray-1 ";

/// The store of a node under `run --ray`. The kernel backs what is live and what is warm.
pub(crate) struct RayStore {
    pub raylet_pid: u32,
    pub live_bytes: u64,
    pub warm_bytes: u64,
    /// What a stock Ray would hold as well.
    pub returned_bytes: u64,
}

impl RayStore {
    pub(crate) fn all(census: &Census) -> Vec<Self> {
        census.segments.iter().filter_map(Self::of).collect()
    }

    pub(crate) fn of(segment: &Segment) -> Option<Self> {
        let holders = if segment.kind == Kind::Ray { &segment.pids[..] } else { &[] };
        holders.iter().copied().filter(|pid| is_raylet(*pid)).find_map(Self::of_raylet)
    }

    fn of_raylet(raylet_pid: u32) -> Option<Self> {
        let figures = fs::read(descriptors(raylet_pid, FIGURES_NAME).next()?).ok()?;
        let ([inode, live, returned], []) = figures.as_chunks() else { return None };
        let [inode, live, returned_bytes] = [*inode, *live, *returned].map(u64::from_le_bytes);
        let backed_bytes = 512 * store_files(raylet_pid).find(|file| file.ino() == inode)?.blocks();
        // A new object has no pages until it is written.
        let live_bytes = live.min(backed_bytes);
        Some(Self { raylet_pid, live_bytes, warm_bytes: backed_bytes - live_bytes, returned_bytes })
    }
}

pub(crate) fn is_raylet(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"raylet\n")
}

/// What the kernel backs of any raylet's store, unless that is on disk.
pub(crate) fn backed_bytes(raylet_pid: u32) -> Option<u64> {
    let is_in_memory =
        |path: &PathBuf| rustix::fs::statfs(path).is_ok_and(|system| system.f_type == TMPFS_MAGIC);
    let store = descriptors(raylet_pid, b"plasma").find(is_in_memory)?;
    Some(512 * store.metadata().ok()?.blocks())
}

const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

fn store_files(raylet_pid: u32) -> impl Iterator<Item = fs::Metadata> {
    descriptors(raylet_pid, b"plasma").filter_map(|path| path.metadata().ok())
}

fn descriptors(pid: u32, part_of_name: &[u8]) -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(move |path| {
        path.read_link().is_ok_and(|name| {
            name.as_os_str().as_bytes().windows(part_of_name.len()).any(|part| part == part_of_name)
        })
    })
}
