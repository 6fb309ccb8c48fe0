//! When a job has ended, and whether it was killed.
//!
//! The holder is not the program's parent, so it has the exit status only from the library.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use ebbtide::internal::ProcessId;
use ebbtide_preload::shm::names::{self, JobId};
use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{NativeEndian, ReadCache};
use serde::{Deserialize, Serialize};

/// A process in the middle of `exec` shows no sign of life, so one look is not enough.
const QUIET_LOOKS: u32 = 4;
const LOOKS_FOR_DAEMONS: u32 = 10;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
enum Main {
    /// It runs a program that will not say how it ends.
    #[default]
    Silent,
    /// It will say if it exits, for as long as it runs the program with this inode.
    Speaking(Option<u64>),
    Exited(u8),
}

pub(super) struct Life {
    pub main: ProcessId,
    state: Main,
    /// Has a copy of `state`, for a twin.
    record: PathBuf,
    members: PathBuf,
    variable: String,
    /// A process of the job that has no library.
    straggler: Option<ProcessId>,
    quiet_looks: u32,
    looks_without_main: u32,
}

impl Life {
    pub(super) fn new(id: JobId, main: ProcessId, folder: &Path) -> Self {
        let (record, members) = (folder.join("main"), folder.join(names::MEMBERS));
        let state =
            serde_json::from_slice(&fs::read(&record).unwrap_or_default()).unwrap_or_default();
        let variable = format!("{}={id},", names::VARIABLE.to_string_lossy());
        Self {
            main,
            state,
            record,
            members,
            variable,
            straggler: None,
            quiet_looks: 0,
            looks_without_main: 0,
        }
    }

    pub(super) fn note_start(&mut self) {
        self.set(if self.runs_go() { Main::Silent } else { Main::Speaking(self.program()) });
    }

    pub(super) fn note_replacing(&mut self) {
        self.set(Main::Silent);
    }

    /// Such a program may load the library, but exits by a system call of its own.
    fn runs_go(&self) -> bool {
        let Ok(file) = File::open(self.program_path()).map(ReadCache::new) else { return false };
        FileHeader64::<NativeEndian>::parse(&file)
            .and_then(|header| header.sections(NativeEndian, &file))
            .is_ok_and(|all| all.section_by_name(NativeEndian, b".go.buildinfo").is_some())
    }

    pub(super) fn note_exit(&mut self, status: u8) {
        self.set(Main::Exited(status));
    }

    fn set(&mut self, state: Main) {
        self.state = state;
        let _ = fs::write(&self.record, serde_json::to_vec(&state).unwrap_or_default());
    }

    fn program(&self) -> Option<u64> {
        fs::metadata(self.program_path()).ok().map(|program| program.ino())
    }

    fn program_path(&self) -> String {
        format!("/proc/{}/exe", self.main.pid)
    }

    pub(super) fn has_exited(&self) -> bool {
        matches!(self.state, Main::Exited(_))
    }

    /// Once the main process has gone. A shell reports its child's signal as 128 and more.
    pub(super) fn was_killed(&self) -> bool {
        matches!(self.state, Main::Speaking(_) | Main::Exited(129..=159))
    }

    /// Whether the next looks are likely to find the end.
    pub(super) fn is_ending(&self) -> bool {
        self.quiet_looks > 0
    }

    /// Whether the main process ended in order, and others go on for long after it.
    pub(super) fn has_left_daemons(&self) -> bool {
        !self.was_killed() && self.looks_without_main > LOOKS_FOR_DAEMONS
    }

    pub(super) fn is_main_running(&mut self) -> bool {
        let program = self.program();
        let is_running = self.main.is_running();
        if is_running
            && program.is_some()
            && matches!(self.state, Main::Speaking(was) if was != program)
        {
            self.set(Main::Silent);
        }
        is_running
    }

    /// For once the main process has gone.
    pub(super) fn have_all_gone(&mut self) -> bool {
        self.looks_without_main = self.looks_without_main.saturating_add(1);
        let is_locked = File::open(&self.members).is_ok_and(|members| members.try_lock().is_err());
        if !is_locked && !self.straggler.is_some_and(|process| process.is_running()) {
            self.straggler = self.find_straggler();
        }
        self.quiet_looks =
            if is_locked || self.straggler.is_some() { 0 } else { self.quiet_looks + 1 };
        self.quiet_looks >= QUIET_LOOKS
    }

    /// As far as can be seen: a process may have overwritten its environment.
    pub(super) fn is_main_alone(&self) -> bool {
        self.find_straggler().is_none()
    }

    fn find_straggler(&self) -> Option<ProcessId> {
        let has_variable = |pid: &u32| {
            let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
            environment
                .split(|byte| *byte == 0)
                .any(|entry| entry.starts_with(self.variable.as_bytes()))
        };
        let entries = fs::read_dir("/proc").ok()?.flatten();
        let mut pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        pids.find(|pid| *pid != self.main.pid && has_variable(pid)).map(ProcessId::of)
    }
}
