//! Each process's heap. Any read may fail, since processes come and go.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::CWD;
use rustix::io::Errno;

use crate::files::Files;
use crate::reader::{Reader, kib_field, number_field, open_directory};

const MAX_COMMAND_BYTES: usize = 256;

/// A process, as the scan saw it.
#[derive(Debug)]
pub struct Process {
    /// In the scanner's PID namespace.
    pub pid: u32,
    /// The start of its command line, with spaces between the words.
    pub command: OsString,
    /// Whether the command line goes on.
    pub is_command_cut: bool,
    /// Anonymous memory. A page that `n` processes share counts `1/n` for each.
    pub(crate) heap_bytes: u64,
    /// The least of that which would go with it, and not stay in its parent or its forks. `None`
    /// if the kernel does not say.
    pub sole_heap_bytes: Option<u64>,
    /// `heap_bytes` counts shared pages in full, for want of a better figure.
    pub(crate) is_overstated: bool,
    /// Its user, if its files and mappings are closed to us.
    pub(crate) closed_uid: Option<u32>,
}

impl Process {
    /// Whether its files and mappings are closed to us.
    pub fn is_closed(&self) -> bool {
        self.closed_uid.is_some()
    }
}

pub(crate) fn list(proc: &Path) -> io::Result<Vec<u32>> {
    let names = fs::read_dir(proc)?.flatten();
    let mut pids: Vec<_> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    Ok(pids)
}

/// Kernel threads show only to one who sees every process.
pub(crate) fn includes_the_kernel(proc: &Path) -> bool {
    fs::read(proc.join("2/comm")).is_ok_and(|name| name == b"kthreadd\n")
}

pub(crate) fn scan(proc: &Path, pids: &[u32], files: &mut Files<'_>) -> Vec<Process> {
    let mut reader = Reader::default();
    let scan_one = |&pid: &u32| {
        let home = proc.join(pid.to_string());
        let mut scan_at =
            |path: &Path| inspect(pid, open_directory(CWD, path).ok()?.as_fd(), &mut reader, files);
        scan_at(&home).or_else(|| {
            // A process whose first thread has exited shows its memory only through the others.
            let threads = list(&home.join("task")).ok()?;
            let thread = threads.into_iter().find(|thread| *thread != pid)?;
            scan_at(&home.join(format!("task/{thread}")))
        })
    };
    pids.iter().filter_map(scan_one).collect()
}

fn inspect(
    pid: u32,
    home: BorrowedFd<'_>,
    reader: &mut Reader,
    files: &mut Files<'_>,
) -> Option<Process> {
    let rollup = reader.read(home, "smaps_rollup");
    let is_closed = matches!(rollup, Err(Errno::ACCESS | Errno::PERM));
    let field = |key| rollup.ok().and_then(|text| kib_field(text, key));
    let has_touched_shared = field("Pss_Shmem:") != Some(0);
    let sole_heap_bytes = rollup.ok().and_then(sole_heap_in_rollup);
    let (heap_bytes, is_overstated, closed_uid) = match rollup.ok().and_then(heap_in_rollup) {
        Some((bytes, is_overstated)) => (bytes, is_overstated, None),
        None => {
            let status = reader.read(home, "status").ok()?;
            let uid = number_field(status, "Uid:").and_then(|uid| uid.try_into().ok());
            (kib_field(status, "RssAnon:")?, true, uid.filter(|_| is_closed))
        }
    };
    if !is_closed {
        files.note_descriptors(pid, home);
        files.note_mappings(pid, home, has_touched_shared, reader);
    }
    let (command, is_command_cut) = command(home, reader);
    Some(Process {
        pid,
        command,
        is_command_cut,
        heap_bytes,
        sole_heap_bytes,
        is_overstated,
        closed_uid,
    })
}

fn heap_in_rollup(rollup: &[u8]) -> Option<(u64, bool)> {
    if let Some(bytes) = kib_field(rollup, "Pss_Anon:") {
        return Some((bytes, false));
    }
    // Before Linux 5.3. Each of these is an upper bound.
    Some((kib_field(rollup, "Anonymous:")?.min(kib_field(rollup, "Pss:")?), true))
}

/// No field says how much anonymous memory is private, but two pairs of them each bound it.
fn sole_heap_in_rollup(rollup: &[u8]) -> Option<u64> {
    let field = |key| kib_field(rollup, key);
    let (share, whole) = (field("Pss_Anon:")?, field("Anonymous:")?);
    // A shared page counts at most half.
    let by_share = share.saturating_mul(2).saturating_sub(whole);
    let files = field("Pss:")?.saturating_sub(share);
    let private = ["Private_Dirty:", "Private_Clean:"].into_iter().filter_map(field);
    Some(by_share.max(private.fold(0, u64::saturating_add).saturating_sub(files)))
}

/// Its start, and whether there is more.
fn command(home: BorrowedFd<'_>, reader: &mut Reader) -> (OsString, bool) {
    let mut is_cut = false;
    let text = ["cmdline", "comm"].into_iter().find_map(|file| {
        let whole = reader.read(home, file).ok()?;
        is_cut = whole.iter().skip(MAX_COMMAND_BYTES).any(|byte| *byte != 0);
        let start = whole.iter().take(MAX_COMMAND_BYTES);
        let spaced: Vec<u8> = start.map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
        Some(spaced.trim_ascii().to_vec()).filter(|text| !text.is_empty())
    });
    (OsString::from_vec(text.unwrap_or_default()), is_cut)
}
