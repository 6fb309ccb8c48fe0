//! Files in memory, and who holds them. A file may be met through a descriptor, a mapping or a
//! directory, and counts once.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ebbtide::internal::{FileMapping, for_each_shared_mapping};
use ebbtide_preload::shm::names::FileId;
use rustix::fs::{self, AtFlags, Dir, FileType};

use crate::mappings;
use crate::mounts::{Location, Mounts};
use crate::reader::{self, Device, Reader, Status, lines};

const DELETED: &[u8] = b" (deleted)";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Key {
    Inode(Device, u64),
    /// Ids are unique only within an IPC namespace, which is `None` for ours.
    SystemV {
        namespace: Option<PathBuf>,
        id: u64,
    },
}

#[derive(Debug)]
pub(crate) struct File {
    pub location: Location,
    pub is_deleted: bool,
    /// It is a memory file that its job sees in `/dev/shm`.
    pub stands_for_tmpfs: bool,
    /// What the kernel has backed, if it would say.
    pub backed_bytes: Option<u64>,
    /// Failing that, the pages that processes have mapped.
    pub mapped_bytes: u64,
    pub uid: Option<u32>,
    pub pids: BTreeSet<u32>,
}

impl File {
    fn at(location: Location) -> Self {
        let pids = BTreeSet::new();
        Self {
            location,
            is_deleted: false,
            stands_for_tmpfs: false,
            backed_bytes: None,
            mapped_bytes: 0,
            uid: None,
            pids,
        }
    }

    fn measure(&mut self, status: Status) {
        self.backed_bytes = Some(status.backed_bytes);
        self.is_deleted = !status.has_name;
        self.uid = Some(status.uid);
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.backed_bytes.unwrap_or(self.mapped_bytes)
    }
}

pub(crate) struct Files<'a> {
    proc: &'a Path,
    pub mounts: &'a Mounts,
    pub files: BTreeMap<Key, File>,
    /// Each mount's device, place and used bytes.
    pub usage: Vec<(Device, Location, u64)>,
    /// By socket inode: a process that has it open.
    pub sockets: HashMap<u64, u32>,
    /// The names of the files of `run --shm`.
    pub markers: HashMap<FileId, Location>,
    /// Processes whose private mappings have not been looked at.
    skimmed: Vec<u32>,
}

impl<'a> Files<'a> {
    pub(crate) fn new(proc: &'a Path, mounts: &'a Mounts) -> Self {
        let table = std::fs::read_to_string(proc.join("sysvipc/shm")).unwrap_or_default();
        let files = table.lines().filter_map(system_v_segment).collect();
        Self {
            proc,
            mounts,
            files,
            usage: Vec::new(),
            sockets: HashMap::new(),
            markers: HashMap::new(),
            skimmed: Vec::new(),
        }
    }

    pub(crate) fn note_descriptors(&mut self, pid: u32, home: BorrowedFd<'_>) {
        let Ok(mut directory) = reader::open_directory(home, "fd").and_then(Dir::new) else {
            return;
        };
        while let (Some(Ok(entry)), Ok(parent)) = (directory.read(), directory.fd()) {
            let name = entry.file_name();
            if name.to_bytes().starts_with(b".") {
                continue;
            }
            let Ok(status) = reader::status(parent, name, AtFlags::empty()) else { continue };
            if status.kind == FileType::Socket {
                self.sockets.insert(status.inode, pid);
            } else if status.kind == FileType::RegularFile
                && self.mounts.is_in_memory(status.device)
                && let Ok(path) = fs::readlinkat(parent, name, Vec::new())
            {
                self.held(Key::Inode(status.device, status.inode), path.to_bytes(), pid)
                    .measure(status);
            }
        }
    }

    /// Private mappings of files in memory are rare. They are looked for only where the process
    /// has touched shared memory that its shared mappings do not explain.
    pub(crate) fn note_mappings(
        &mut self,
        pid: u32,
        home: BorrowedFd<'_>,
        has_touched_any: bool,
        reader: &mut Reader,
    ) {
        let mut has_shared = false;
        let queried = for_each_shared_mapping(home, |mapping| {
            has_shared |= self.note_mapping(pid, home, &mapping);
        });
        if queried.is_err() || (has_touched_any && !has_shared) {
            self.note_all_mappings(pid, home, reader);
        } else {
            self.skimmed.push(pid);
        }
    }

    /// Before a file is called an orphan, the private mappings are ruled out too.
    pub(crate) fn note_private_mappings(&mut self) {
        let mut reader = Reader::default();
        for pid in std::mem::take(&mut self.skimmed) {
            if let Ok(home) = reader::open_directory(fs::CWD, self.proc.join(pid.to_string())) {
                self.note_all_mappings(pid, home.as_fd(), &mut reader);
            }
        }
    }

    fn note_all_mappings(&mut self, pid: u32, home: BorrowedFd<'_>, reader: &mut Reader) {
        for mapping in
            lines(reader.read(home, "maps").unwrap_or_default()).filter_map(mappings::parse)
        {
            self.note_mapping(pid, home, &mapping);
        }
    }

    /// Whether it maps a file in memory.
    fn note_mapping(&mut self, pid: u32, home: BorrowedFd<'_>, mapping: &FileMapping<'_>) -> bool {
        let Some(key) = self.key(mapping, pid) else { return false };
        let file = self.held(key, mapping.path, pid);
        // This takes CAP_SYS_ADMIN, which root in a container usually lacks.
        if file.backed_bytes.is_none()
            && let Ok(status) = reader::status(home, &mappings::link(mapping), AtFlags::empty())
            && status.inode == mapping.inode
        {
            match status.kind {
                FileType::RegularFile => file.measure(status),
                _ => file.backed_bytes = Some(0),
            }
        }
        true
    }

    pub(crate) fn note_listed(&mut self, status: Status, location: Location) {
        let key = Key::Inode(status.device, status.inode);
        let file = self.files.entry(key).or_insert_with(|| File::at(location.clone()));
        // Truer than a descriptor's path, which may name a link that has since been removed.
        file.location = location;
        file.measure(status);
    }

    pub(crate) fn note_mount(&mut self, device: Device, point: Location, used_bytes: u64) {
        self.usage.push((device, point, used_bytes));
    }

    /// Sizes the files that nothing else could, by the slow `smaps` of those who map them.
    pub(crate) fn measure_by_mapped_pages(&mut self) {
        if !ebbtide::internal::kernel_counts_pages() {
            let nameless = self.files.values_mut().filter(|file| file.is_deleted);
            nameless.for_each(|file| file.backed_bytes = None);
        }
        let is_unsized = |file: &&File| file.backed_bytes.is_none() && file.is_deleted;
        let holders = self.files.values().filter(is_unsized).flat_map(|file| &file.pids);
        let mut reader = Reader::default();
        for pid in holders.copied().collect::<BTreeSet<_>>() {
            let smaps = reader.read(fs::CWD, self.proc.join(format!("{pid}/smaps")));
            for (mapping, bytes) in mappings::shares(smaps.unwrap_or_default()) {
                let file = self.key(&mapping, pid).and_then(|key| self.files.get_mut(&key));
                if let Some(file) = file.filter(|file| file.is_deleted) {
                    file.mapped_bytes = file.mapped_bytes.saturating_add(bytes);
                }
            }
        }
    }

    fn key(&self, mapping: &FileMapping<'_>, pid: u32) -> Option<Key> {
        if self.mounts.memfd_device == Some(mapping.device) && mapping.path.starts_with(b"/SYSV") {
            let of = |name: &str| std::fs::read_link(self.proc.join(name).join("ns/ipc")).ok();
            let namespace =
                of(&pid.to_string()).filter(|theirs| Some(theirs) != of("self").as_ref());
            return Some(Key::SystemV { namespace, id: mapping.inode });
        }
        self.mounts
            .is_in_memory(mapping.device)
            .then_some(Key::Inode(mapping.device, mapping.inode))
    }

    fn held(&mut self, key: Key, path: &[u8], pid: u32) -> &mut File {
        let file = self.files.entry(key).or_insert_with(|| {
            let stem = path.strip_suffix(DELETED);
            // A named anonymous mapping has no path either.
            let is_deleted = stem.is_some() || path.starts_with(b"[");
            let path = OsStr::from_bytes(stem.unwrap_or(path)).into();
            File { is_deleted, ..File::at(self.mounts.locate(path, pid)) }
        });
        file.pids.insert(pid);
        file
    }
}

/// A row of `/proc/sysvipc/shm`, whose last two columns are the bytes in memory and in swap.
fn system_v_segment(row: &str) -> Option<(Key, File)> {
    let columns: Vec<_> = row.split_ascii_whitespace().collect();
    let number = |index: usize| columns.get(index)?.parse::<u64>().ok();
    let location = Location { path: PathBuf::new(), seen_by: None };
    let backed_bytes = Some(number(14)?.saturating_add(number(15)?));
    let file = File { backed_bytes, ..File::at(location) };
    Some((Key::SystemV { namespace: None, id: number(1)? }, file))
}
