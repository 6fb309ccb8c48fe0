//! A node's configuration, and what changing it does to the stores that are running.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Retain};

/// A node's configuration. The sockets differ, and the reserves fit the limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeConfig {
    pub limit_bytes: u64,
    pub retain: Retain,
    pub spill: Option<SpillConfig>,
    pub tenants: Vec<TenantConfig>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpillConfig {
    pub directory: PathBuf,
    pub limit_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantConfig {
    pub name: String,
    pub socket: PathBuf,
    pub quota: Quota,
    /// Sorted. Without any, the tenant is the server's own user and root.
    pub users: Vec<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub reserve_bytes: u64,
    pub limit_bytes: u64,
}

/// A server, and the configuration that it has applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunningNode {
    /// The server's user.
    pub owner: u32,
    pub config: NodeConfig,
}

/// Why a reload ends a tenant's store.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Ending {
    #[error("its socket is no longer listed")]
    Removed,
    #[error("it was renamed")]
    Renamed,
    /// Memory that a process has mapped cannot be taken from it, so that user could go on reading.
    #[error("it lost a uid ({0})")]
    LostUser(u32),
}

impl NodeConfig {
    /// What tenants share beyond their reserves.
    pub fn pool_bytes(&self) -> u64 {
        let reserves = self.tenants.iter().map(|tenant| tenant.quota.reserve_bytes);
        reserves.fold(self.limit_bytes, u64::saturating_sub)
    }

    pub(crate) fn spill_directory(&self) -> Option<PathBuf> {
        self.spill.as_ref().map(|spill| spill.directory.clone())
    }

    /// Tenants have fixed parts of the disk, in proportion to their limits.
    pub(crate) fn spill_limit_bytes(&self, quota: Quota) -> Option<u64> {
        let bytes = u128::from(self.spill.as_ref()?.limit_bytes?) * u128::from(quota.limit_bytes);
        let limits = self.tenants.iter().map(|tenant| u128::from(tenant.quota.limit_bytes));
        bytes.checked_div(limits.sum())?.try_into().ok()
    }
}

impl RunningNode {
    /// Fails for a change that no reload can make.
    pub fn check_change(&self, next: &NodeConfig) -> Result<()> {
        match next.spill_directory() == self.config.spill_directory() {
            true => Ok(()),
            false => {
                Err(Error::InvalidInput("changing the spill directory needs a restart".into()))
            }
        }
    }

    /// The stores that a change to `next` would end.
    pub fn endings(&self, next: &NodeConfig) -> Vec<(&TenantConfig, Ending)> {
        let users = |tenant: &TenantConfig| match tenant.users.is_empty() {
            true => vec![self.owner, 0],
            false => tenant.users.clone(),
        };
        let ending = |old: &TenantConfig| match next.tenants.iter().find(|t| t.socket == old.socket)
        {
            None => Some(Ending::Removed),
            Some(new) if new.name != old.name => Some(Ending::Renamed),
            Some(new) => {
                let kept = users(new);
                users(old).into_iter().find(|user| !kept.contains(user)).map(Ending::LostUser)
            }
        };
        self.config.tenants.iter().filter_map(|old| Some((old, ending(old)?))).collect()
    }
}
