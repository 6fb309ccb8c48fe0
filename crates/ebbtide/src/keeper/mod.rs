//! The keeper: the one process that owns a store's space.
//!
//! `core` decides, with the clock and the kernel passed in. `driver` makes the system calls.

mod core;
mod driver;

use serde::{Deserialize, Serialize};

pub use self::core::Quota;
pub use driver::{Node, Plan, Server, TenantPlan, become_private_keeper};
pub(crate) use driver::{ORDERS_VARIABLE, Orders};

use crate::units::MIB;
use crate::{Error, Result, Retain, Size};

/// The settings of a new store.
///
/// ```
/// let config = ebbtide::Config::default().limit("512MiB".parse()?);
/// # Ok::<(), ebbtide::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    limit_bytes: Option<u64>,
    retain: Retain,
}

impl Config {
    /// The most memory that the store may hold. By default, whatever the cgroup and the machine
    /// have free.
    pub fn limit(self, limit: Size) -> Self {
        Self { limit_bytes: Some(limit.0), ..self }
    }

    pub fn retain(self, retain: Retain) -> Self {
        Self { retain, ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.limit_bytes {
            Some(bytes) if bytes < MIB => Err(Error::InvalidInput(format!(
                "a limit of {} is below the minimum of 1 MiB. A bare number is in bytes: add a unit.",
                Size(bytes)
            ))),
            _ => Ok(()),
        }
    }
}
