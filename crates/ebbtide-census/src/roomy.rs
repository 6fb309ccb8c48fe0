//! The files of `run --shm`: memory files, whose names in `/dev/shm` are symbolic links.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use ebbtide_preload::shm::names::{DEV_SHM, FileId, HOLDER_NAME};

use crate::files::Files;

/// Gives each the name that its job knows it by, and leaves only the job's processes holding it.
pub(crate) fn give_names(proc: &Path, files: &mut Files<'_>) {
    let mut holders = HashMap::new();
    let mut is_holder = |pid: u32| {
        *holders.entry(pid).or_insert_with(|| {
            let name = std::fs::read(proc.join(format!("{pid}/comm"))).unwrap_or_default();
            name.trim_ascii_end() == HOLDER_NAME.to_bytes()
        })
    };
    for file in files.files.values_mut() {
        let label = file.location.path.as_os_str().as_bytes();
        let Some((id, first_name)) = FileId::of_open_file(label) else { continue };
        match files.markers.get(&id) {
            Some(marker) => (file.location, file.is_deleted) = (marker.clone(), false),
            None => file.location.path = Path::new(DEV_SHM).join(OsStr::from_bytes(first_name)),
        }
        file.stands_for_tmpfs = true;
        file.pids.retain(|pid| !is_holder(*pid));
    }
}
