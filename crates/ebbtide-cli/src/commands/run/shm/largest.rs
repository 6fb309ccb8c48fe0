//! The job's largest files, for `--summary`. Most have gone by the time that it is printed.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ebbtide::Size;

use super::files::Held;
use crate::output::say;
use crate::wording::{counted, echoed, shown};

const SHOWN: usize = 5;

struct Entry {
    path: PathBuf,
    maker: String,
    bytes: u64,
}

#[derive(Default)]
pub(super) struct Largest {
    made: usize,
    /// Who made each file that still has a name.
    makers: HashMap<u128, String>,
    entries: Vec<(u128, Entry)>,
}

impl Largest {
    pub(super) fn note_new(&mut self, token: u128, pid: Option<u32>) {
        self.made += 1;
        self.makers.insert(token, process(pid));
    }

    /// For a file that may have no name left, as Ray's store has.
    pub(super) fn note_size(&mut self, token: u128, path: PathBuf, bytes: u64, pid: Option<u32>) {
        let known = self.entries.iter().position(|(known, _)| *known == token);
        let known = known.map(|index| self.entries.remove(index).1);
        let bytes = known.as_ref().map_or(bytes, |known| known.bytes.max(bytes));
        let maker = known.map(|known| known.maker).or_else(|| self.makers.get(&token).cloned());
        self.entries
            .push((token, Entry { path, maker: maker.unwrap_or_else(|| process(pid)), bytes }));
        self.entries.sort_by_key(|(_, entry)| std::cmp::Reverse(entry.bytes));
        self.entries.truncate(SHOWN);
    }

    /// As a file loses its last name, or the job ends.
    pub(super) fn note_last_look(&mut self, held: &Held) {
        self.note_size(held.id.token, held.path(), held.backed_bytes(), None);
        self.makers.remove(&held.id.token);
    }

    pub(super) fn print(&self) {
        say(format_args!("--shm made {}", counted(self.made, "file", "files")));
        for (_, Entry { path, maker, bytes }) in
            self.entries.iter().filter(|(_, entry)| entry.bytes > 0)
        {
            say(format_args!("  {}: up to {}, by {maker}", shown(path), Size(*bytes)));
        }
    }
}

fn process(pid: Option<u32>) -> String {
    let Some(pid) = pid else { return "an unknown process".into() };
    let line = std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words = line.split(|byte| *byte == 0).take(2);
    let names = words.filter_map(|word| Path::new(OsStr::from_bytes(word)).file_name());
    format!("pid {pid} ({})", echoed(names.collect::<Vec<_>>().join(OsStr::new(" "))))
}
