//! The settings of a store.

use std::ffi::OsString;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::excerpt::excerpt;
use crate::sys::SpillFile;
use crate::units::MIB;
use crate::{Error, Result, Retain, Size};

/// The settings of a new store.
///
/// ```
/// let config = ebbtide::Config::default().limit("512MiB".parse()?);
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    pub(super) limit_bytes: Option<u64>,
    pub(super) retain: Retain,
    /// Not a `PathBuf`, which can be serialised only if it is UTF-8.
    spill_dir: Option<OsString>,
    pub(super) spill_limit_bytes: Option<u64>,
}

impl Config {
    /// The most memory that the store may hold. By default, whatever the cgroup and the machine
    /// have free.
    pub fn limit(self, limit: Size) -> Self {
        Self { limit_bytes: Some(limit.0), ..self }
    }

    /// How long freed memory stays warm.
    pub fn retain(self, retain: Retain) -> Self {
        Self { retain, ..self }
    }

    /// Lets a full store move objects that nobody is viewing to a nameless file in `directory`,
    /// which is created if need be.
    pub fn spill_dir(self, directory: impl AsRef<Path>) -> Self {
        let directory = directory.as_ref();
        let absolute = std::path::absolute(directory).unwrap_or_else(|_| directory.into());
        Self { spill_dir: Some(absolute.into()), ..self }
    }

    /// The most disk space that spilling may take. By default, nearly all that is free.
    pub fn spill_limit(self, limit: Size) -> Self {
        Self { spill_limit_bytes: Some(limit.0), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let mut limits = [self.limit_bytes, self.spill_limit_bytes].into_iter().flatten();
        if let Some(bytes) = limits.find(|bytes| *bytes < MIB) {
            return Err(Error::InvalidInput(format!(
                "a limit of {} is below the minimum of 1 MiB. A bare number is in bytes: add a unit.",
                Size(bytes)
            )));
        }
        if self.spill_dir.is_none() && self.spill_limit_bytes.is_some() {
            return Err(Error::InvalidInput("a spill limit needs a spill directory".into()));
        }
        self.open_spill_file().map(drop)
    }

    pub(super) fn open_spill_file(&self) -> Result<Option<SpillFile>> {
        let Some(directory) = self.spill_dir.as_ref().map(Path::new) else { return Ok(None) };
        SpillFile::create(directory).map(Some).map_err(|error| {
            Error::InvalidInput(format!(
                "cannot spill to {:?}: {error}",
                excerpt(directory.display())
            ))
        })
    }
}
