//! A node's configuration, and what changing it does to the stores that are running.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{Error, Result, Retain};

/// A node's configuration. The sockets differ, and the reserves fit the limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeConfig {
    /// The most that all tenants hold together.
    pub limit_bytes: u64,
    /// How long freed memory stays warm.
    pub retain: Retain,
    /// `None` for a node that never spills.
    pub spill: Option<SpillConfig>,
    /// Each gets a store of its own.
    pub tenants: Vec<TenantConfig>,
}

/// Where a node's tenants spill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpillConfig {
    /// Each tenant has a nameless file there.
    pub directory: PathBuf,
    /// The most disk space for all of them.
    pub limit_bytes: Option<u64>,
}

/// One tenant of a node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TenantConfig {
    /// What statistics and logs call it.
    pub name: String,
    /// Where it listens.
    pub socket: PathBuf,
    /// Its part of the memory.
    pub quota: Quota,
    /// Sorted. Without any, the tenant is the server's own user and root.
    pub users: Vec<u32>,
}

/// A tenant's part of a node's memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    /// What no other tenant can take.
    pub reserve_bytes: u64,
    /// The most that it may hold, reserve included.
    pub limit_bytes: u64,
}

/// A server, and the configuration that it has applied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunningNode {
    /// The server's user.
    pub owner: u32,
    /// What it has applied.
    pub config: NodeConfig,
}

/// Why a reload ends a tenant's store.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Ending {
    /// No tenant has its socket.
    #[error("its socket is no longer listed")]
    Removed,
    /// Another tenant has its socket.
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
