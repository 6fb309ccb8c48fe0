//! `run --shm`: a `/dev/shm` with no size of its own.
//!
//! A new file there is a memory file that the job's holder keeps, and its name is a symbolic
//! link, the *marker*. Folders, renames, hard links and removals so stay the kernel's business.
//! The functions in [`calls`] make the files, and hide that their names are links.

pub mod calls;
mod files;
mod holder;
mod job;
pub mod names;
mod region;
mod room;
pub mod wire;

pub use files::remove_marker;

/// Runs before the program's `main`.
pub(crate) fn start(start: &crate::sys::start::Start) {
    let has_nameless_output =
        || rustix::fs::stat(c"/proc/self/fd/1").is_ok_and(|out| out.st_nlink == 0);
    // A shell may have made the file, for this program to fill.
    if job::join(start).is_some() && has_nameless_output() {
        room::look_at_next_growth();
    }
}
