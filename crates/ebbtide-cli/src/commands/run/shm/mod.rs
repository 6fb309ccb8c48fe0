//! `run --shm`: start the job's holder, which keeps the files that its processes make in
//! `/dev/shm`. The other half is `ebbtide_preload::shm`.

mod files;
mod folder;
mod holder;
mod holes;
mod largest;
mod leftovers;
mod life;
mod markers;
mod room;
mod sys;

use std::ffi::OsStr;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use ebbtide::internal::{ProcessId, run_detached};
use ebbtide_preload::shm::names::{self, JobId, Settings};
use ebbtide_preload::shm::wire;
use ebbtide_preload::sys::locks;
use folder::Folder;
use holder::Job;
use rustix::fs::{self, Access, Mode, OFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use crate::failure::Failure;
use crate::preload;

/// Starts a holder for this process's job, and has `command` use it.
pub(super) fn provide(command: &mut Command, wants_summary: bool) -> Result<(), Failure> {
    let place = preload::inject(command)?;
    let variable = OsStr::from_bytes(names::VARIABLE.to_bytes());
    let is_writable = fs::access(names::DEV_SHM, Access::WRITE_OK | Access::EXEC_OK).is_ok();
    let device = fs::stat(names::DEV_SHM).ok().filter(|_| is_writable).map(|top| top.st_dev);
    if std::env::var_os(variable).is_some_and(|enclosing| serves(&enclosing, device)) {
        return Ok(());
    }
    let settings = start(&place, device, wants_summary).map_err(|source| {
        ebbtide::Error::System { action: "start the holder for --shm", source }
    })?;
    command.env(variable, settings);
    Ok(())
}

/// Whether the holder of an enclosing job can be this one's too.
fn serves(settings: &OsStr, device: Option<u64>) -> bool {
    let answers = |id| net::connect(socket()?, &wire::address(id)?);
    Settings::parse(settings.as_bytes())
        .is_some_and(|job| job.device == device && answers(job.id).is_ok())
}

fn socket() -> rustix::io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)
}

/// Gives the settings for the job's environment.
fn start(place: &Path, device: Option<u64>, wants_summary: bool) -> io::Result<String> {
    let number = i64::from_ne_bytes(random()?) & (i64::MAX >> 1);
    let id = JobId { user: rustix::process::geteuid().as_raw(), number };
    let key = u64::from_ne_bytes(random()?);
    let main_pid = rustix::process::getpid().as_raw_pid();
    let text = place.to_str().filter(|text| text.len() <= names::MAX_PLACE_BYTES);
    let text = text.ok_or_else(|| io::Error::other("TMPDIR is too long, or not UTF-8"))?;
    let settings = Settings { id, key, main_pid, device, place: text }.to_string();

    let folder = Folder::create(place, id, device.is_none())?;
    let root =
        device.map_or_else(|| folder.path.join(names::STAND_IN), |_| PathBuf::from(names::DEV_SHM));
    let top = fs::open(&root, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
    if !locks::lock_byte(top.as_fd(), id.number) {
        return Err(io::Error::last_os_error());
    }
    leftovers::remove_stale(&root, top.as_fd());
    let listener = socket()?;
    net::bind(&listener, &wire::address(id)?)?;
    net::listen(&listener, i32::MAX)?;

    let main = ProcessId::current();
    let has_dev_shm = device.is_some();
    let is_child_of_init = rustix::process::getppid().is_some_and(rustix::process::Pid::is_init);
    let job = Job {
        id,
        key,
        main,
        folder,
        root,
        has_dev_shm,
        wants_summary,
        is_child_of_init,
        listener,
        top,
    };
    let stderr = io::stderr();
    run_detached(&[job.descriptors().as_slice(), &[stderr.as_fd()]].concat(), || {
        holder::run(&job)
    })?;
    Ok(settings)
}

fn random() -> io::Result<[u8; 8]> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}
