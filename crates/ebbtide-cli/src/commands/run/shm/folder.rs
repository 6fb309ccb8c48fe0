//! A job's folder, through which a marker leads the kernel to its file.
//!
//! ```text
//! /dev/shm/NAME     -> FOLDER/held/TOKEN
//! FOLDER/held       -> /proc/PID/cwd/JOB     the holder works in FOLDER
//! FOLDER/JOB/TOKEN  -> ../fd/N
//! FOLDER/fd         -> /proc/PID/fd
//! ```
//!
//! A process that later has that pid has no `JOB` in its working folder, and a token is never used
//! twice, so a stale marker leads nowhere. What is missing is then a folder in the middle of the
//! path, so `O_CREAT` makes no empty file either.
//!
//! A file takes only a short link here. Anything that takes a block of the disk can take
//! milliseconds to remove.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::RawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use ebbtide_preload::shm::names::{self, JobId};

pub(super) struct Folder {
    pub path: PathBuf,
    /// Locked while the job has a holder.
    pub lock: File,
    tokens: PathBuf,
}

impl Folder {
    /// Also removes the folders of jobs that were killed.
    pub(super) fn create(place: &Path, id: JobId, needs_stand_in: bool) -> io::Result<Self> {
        for entry in fs::read_dir(place)?.flatten() {
            let is_of_a_job = JobId::parse(entry.file_name().as_bytes()).is_some();
            if is_of_a_job && File::open(entry.path()).is_ok_and(|folder| folder.try_lock().is_ok())
            {
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        // It gets its name once it is locked, or another job could take it for a dead one's.
        let draft = tempfile::tempdir_in(place)?;
        let lock = File::open(&draft)?;
        lock.lock()?;
        let set_mode = |name: &str, mode| {
            fs::set_permissions(draft.path().join(name), Permissions::from_mode(mode))
        };
        let name = id.to_string();
        set_mode(".", 0o711)?;
        fs::create_dir(draft.path().join(&name)).and_then(|()| set_mode(&name, 0o700))?;
        fs::write(draft.path().join(names::MEMBERS), "")
            .and_then(|()| set_mode(names::MEMBERS, 0o644))?;
        if needs_stand_in {
            fs::create_dir(draft.path().join(names::STAND_IN))?;
            set_mode(names::STAND_IN, 0o1777)?;
        }
        let path = place.join(&name);
        fs::rename(&draft, &path)?;
        Ok(Self { tokens: path.join(name), path, lock })
    }

    /// Makes the markers lead through this process.
    pub(super) fn lead_here(&self) -> io::Result<()> {
        let (home, job) = (format!("/proc/{}", std::process::id()), self.tokens.file_name());
        std::env::set_current_dir(&self.path)?;
        let held = Path::new(&home).join("cwd").join(job.unwrap_or_default());
        // `held` comes last, since it guards the other.
        for (name, target) in [("fd", Path::new(&home).join("fd")), ("held", held)] {
            let _ = fs::remove_file("next");
            symlink(target, "next")?;
            fs::rename("next", name)?;
        }
        Ok(())
    }

    pub(super) fn add(&self, token: u128, descriptor: RawFd) -> io::Result<()> {
        self.remove(token);
        symlink(format!("../fd/{descriptor}"), self.tokens.join(format!("{token:x}")))
    }

    /// Those that have a link.
    pub(super) fn tokens(&self) -> impl Iterator<Item = u128> {
        let entries = fs::read_dir(&self.tokens).into_iter().flatten().flatten();
        entries.filter_map(|entry| u128::from_str_radix(entry.file_name().to_str()?, 16).ok())
    }

    pub(super) fn remove(&self, token: u128) {
        let _ = fs::remove_file(self.tokens.join(format!("{token:x}")));
    }
}
