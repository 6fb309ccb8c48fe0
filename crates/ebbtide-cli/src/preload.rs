//! Getting `ebbtide-preload` into a program.
//!
//! The loader needs it as a file, for as long as any process of the job may start another, and
//! also after one changes its user. So it is kept, named by its contents, for all of a user's jobs.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File, Permissions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use rustix::fs::StatVfsMountFlags;

use crate::failure::Failure;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
const PRELOAD_VARIABLE: &str = "LD_PRELOAD";
const FILE_PREFIX: &str = "libebbtide-";

/// Has `command` and all that it starts load the library, after any that the user preloads.
/// Gives the library's folder, which is this user's own.
pub(crate) fn inject(command: &mut Command) -> Result<PathBuf, Failure> {
    let mut library = install()?;
    let inherited = std::env::var_os(PRELOAD_VARIABLE).unwrap_or_default();
    command.env(PRELOAD_VARIABLE, with_library(inherited.as_bytes(), &library));
    library.pop();
    Ok(library)
}

/// The copy of an enclosing job, which may be of another version, makes way.
fn with_library(list: &[u8], library: &Path) -> OsString {
    let is_ours = |path: &Path| {
        path.file_name().is_some_and(|name| name.as_bytes().starts_with(FILE_PREFIX.as_bytes()))
    };
    let paths = list.split(is_separator).map(|path| Path::new(std::ffi::OsStr::from_bytes(path)));
    let theirs = paths.filter(|path| !path.as_os_str().is_empty() && !is_ours(path));
    theirs.chain([library]).map(Path::as_os_str).collect::<Vec<_>>().join(":".as_ref())
}

fn is_separator(byte: &u8) -> bool {
    b": ".contains(byte)
}

fn install() -> Result<PathBuf, Failure> {
    let from_variable = |name| std::env::var_os(name).map(PathBuf::from);
    // /tmp comes first because every user can reach it.
    let places = [Some("/tmp".into()), from_variable("TMPDIR"), Some("/var/tmp".into())];
    let mut refusals = Vec::new();
    for place in places.into_iter().chain([from_variable("HOME")]).flatten() {
        match install_in(&place) {
            Ok(path) => return Ok(path),
            Err(error) => refusals.push(format!("{}: {error}", place.display())),
        }
    }
    Err(Failure::Unwritable(format!(
        "found no folder for the library that this job preloads ({}). Set TMPDIR to one that is \
         writable and not mounted noexec.",
        refusals.join("; ")
    )))
}

fn install_in(place: &Path) -> io::Result<PathBuf> {
    let user = rustix::process::geteuid().as_raw();
    let folder = place.canonicalize()?.join(format!(".ebbtide-{user}"));
    if folder.as_os_str().as_bytes().iter().any(is_separator) {
        return Err(io::Error::other("the loader takes no path with a space or a colon"));
    }
    if rustix::fs::statvfs(place)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(io::Error::other("it is mounted noexec"));
    }
    let made = DirBuilder::new().mode(0o755).create(&folder);
    let found = folder.symlink_metadata().map_err(|missing| made.err().unwrap_or(missing))?;
    if !found.is_dir() || found.uid() != user || found.mode() & 0o022 != 0 {
        return Err(io::Error::other(format!("others can write to {}", folder.display())));
    }
    if found.mode() & 0o755 != 0o755 {
        fs::set_permissions(&folder, Permissions::from_mode(0o755))?;
    }

    let mut digest = DefaultHasher::new();
    digest.write(LIBRARY);
    let path = folder.join(format!("{FILE_PREFIX}{:016x}.so", digest.finish()));
    if fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY) {
        // Cleaners of /tmp go by age.
        let _ = File::open(&path).and_then(|file| file.set_modified(SystemTime::now()));
        return Ok(path);
    }
    let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
    draft.write_all(LIBRARY)?;
    draft.as_file().set_permissions(Permissions::from_mode(0o755))?;
    draft.persist(&path)?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_users_own_libraries_stay_and_come_first() {
        let ours = Path::new("/tmp/libebbtide-2.so");
        assert_eq!(with_library(b"", ours), "/tmp/libebbtide-2.so");
        let list = with_library(b"a.so /old/libebbtide-1.so:/lib/b.so", ours);
        assert_eq!(list, "a.so:/lib/b.so:/tmp/libebbtide-2.so");
    }

    #[test]
    fn a_damaged_copy_is_replaced_and_a_folder_that_others_can_write_is_refused() {
        let place = tempfile::tempdir().unwrap();
        let path = install_in(place.path()).unwrap();
        fs::write(&path, "damaged").unwrap();
        assert_eq!(fs::read(install_in(place.path()).unwrap()).unwrap(), LIBRARY);
        fs::set_permissions(path.parent().unwrap(), Permissions::from_mode(0o777)).unwrap();
        assert!(install_in(place.path()).is_err());
    }
}
