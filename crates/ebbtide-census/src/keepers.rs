//! Finding stores' sockets, which nothing registers anywhere.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use ebbtide_memory::internal::read_text;

/// The flags column of a listening socket.
const LISTENING: &str = "00010000";

/// The inode and bound name of each store's socket in this network namespace, whoever owns it.
/// Far cheaper than a census.
pub fn listening_stores() -> BTreeMap<u64, String> {
    let table = read_text(Path::new("/proc/self/net/unix")).unwrap_or_default();
    listeners(&table).map(|(inode, name)| (inode, name.into())).collect()
}

fn listeners(table: &str) -> impl Iterator<Item = (u64, &str)> {
    table.lines().filter(|row| row.contains("ebbtide-")).filter_map(|row| {
        let mut columns = row.split_ascii_whitespace();
        let (flags, inode, name) = (columns.nth(3)?, columns.nth(2)?, columns.next()?);
        let is_ours = is_private(name) || name.contains("/.ebbtide-");
        (flags == LISTENING && is_ours).then_some((inode.parse().ok()?, name))
    })
}

fn is_private(name: &str) -> bool {
    let digits = name.strip_prefix("@ebbtide-").unwrap_or_default();
    digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// Finds keepers and their sockets, given which process has which socket open.
pub(crate) struct Keepers<'a> {
    proc: &'a Path,
    owners: &'a HashMap<u64, u32>,
    /// By network namespace: its table of sockets.
    tables: HashMap<Option<PathBuf>, String>,
}

impl<'a> Keepers<'a> {
    pub(crate) fn new(proc: &'a Path, owners: &'a HashMap<u64, u32>) -> Self {
        Self { proc, owners, tables: HashMap::new() }
    }

    /// Each as a path that works from here, or as `@` and an abstract name. Empty unless `pid` is
    /// a keeper.
    pub(crate) fn sockets_of(&mut self, pid: u32) -> Vec<PathBuf> {
        let home = self.proc.join(pid.to_string());
        let table = self.tables.entry(fs::read_link(home.join("ns/net")).ok());
        let table = table.or_insert_with(|| read_text(&home.join("net/unix")).unwrap_or_default());
        let own = listeners(table).filter(|(inode, _)| self.owners.get(inode) == Some(&pid));
        let mut sockets: Vec<_> = own.filter_map(|(_, name)| resolve(&home, name)).collect();
        sockets.sort();
        sockets
    }
}

/// `serve` binds `/proc/self/fd/N/.ebbtide-DIGEST`, and renames that to the name with this
/// digest. The kernel remembers only the first, but the keeper still has the directory open.
fn resolve(home: &Path, bound: &str) -> Option<PathBuf> {
    if is_private(bound) {
        return Some(bound.into());
    }
    let (descriptor, digest) = bound.strip_prefix("/proc/self/fd/")?.split_once("/.ebbtide-")?;
    let directory = home.join(format!("fd/{}", descriptor.parse::<u32>().ok()?));
    let socket = fs::read_dir(&directory).ok()?.flatten().find(|entry| {
        entry.file_type().is_ok_and(|kind| kind.is_socket())
            && blake3::hash(entry.file_name().as_bytes()).to_hex()[..16] == *digest
    })?;
    let theirs = fs::read_link(&directory).ok()?.join(socket.file_name());
    let identity = |path: &Path| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    if identity(&theirs) == identity(&socket.path()) {
        return Some(theirs);
    }
    Some(home.join("root").join(theirs.strip_prefix("/").ok()?))
}
