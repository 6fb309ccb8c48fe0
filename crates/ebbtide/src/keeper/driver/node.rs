//! A node-wide store: tenants that share a budget, and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use ebbtide_memory::Gauge;

use super::endpoint::Endpoint;
use super::event_loop::{WIND_UP_TIMEOUT, connection_limit};
use super::lease::Terms;
use super::tenant::{Premises, Tenant};
use crate::keeper::Config;
use crate::keeper::core::{Budget, Quota};
use crate::{Error, Result, Retain, Size};

/// A store that a reload ends goes on giving its memory back after this.
const END_TIMEOUT: Duration = Duration::from_secs(2);
/// A welcome carries two descriptors, which count against our limit until they are received.
const DESCRIPTORS_PER_CONNECTION: u64 = 2;

/// A node's configuration. The sockets differ, and the reserves fit the limit.
#[derive(Clone, Debug, PartialEq)]
pub struct NodeConfig {
    pub limit_bytes: u64,
    pub retain: Retain,
    pub spill: Option<SpillConfig>,
    pub tenants: Vec<TenantConfig>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SpillConfig {
    pub directory: PathBuf,
    pub limit_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct TenantConfig {
    pub name: String,
    pub socket: PathBuf,
    pub quota: Quota,
    /// Sorted. Without any, the tenant is the server's own user and root.
    pub users: Vec<u32>,
}

impl NodeConfig {
    /// What tenants share beyond their reserves.
    pub fn pool_bytes(&self) -> u64 {
        let reserves = self.tenants.iter().map(|tenant| tenant.quota.reserve_bytes);
        reserves.fold(self.limit_bytes, u64::saturating_sub)
    }

    fn spill_directory(&self) -> Option<PathBuf> {
        self.spill.as_ref().map(|spill| spill.directory.clone())
    }

    /// Tenants have fixed parts of the disk, in proportion to their limits.
    fn spill_limit_bytes(&self, quota: Quota) -> Option<u64> {
        let bytes = u128::from(self.spill.as_ref()?.limit_bytes?) * u128::from(quota.limit_bytes);
        let limits = self.tenants.iter().map(|tenant| u128::from(tenant.quota.limit_bytes));
        bytes.checked_div(limits.sum())?.try_into().ok()
    }
}

impl TenantConfig {
    fn members(&self) -> Vec<u32> {
        let owner = rustix::process::geteuid().as_raw();
        if self.users.is_empty() { vec![owner, 0] } else { self.users.clone() }
    }

    /// Memory that a process has mapped cannot be taken from it. So a store that loses a user
    /// has to end, or that user could go on reading it.
    fn can_become(&self, next: &Self) -> bool {
        let kept = next.members();
        self.name == next.name && self.members().iter().all(|user| kept.contains(user))
    }
}

struct Running {
    plan: TenantConfig,
    tenant: Tenant,
    endpoint: Endpoint,
}

/// Its tenants are served, each by a thread, until it is dropped.
pub struct Node {
    budget: Budget,
    started: Instant,
    spill_directory: Option<PathBuf>,
    /// By socket.
    running: BTreeMap<PathBuf, Running>,
}

impl Node {
    pub fn start(plan: &NodeConfig) -> Result<Self> {
        let (budget, running) = Default::default();
        let (started, spill_directory) = (Instant::now(), plan.spill_directory());
        let mut node = Self { budget, started, spill_directory, running };
        node.apply(plan)?;
        Ok(node)
    }

    /// Changes nothing if it fails.
    pub fn apply(&mut self, plan: &NodeConfig) -> Result<()> {
        if plan.spill_directory() != self.spill_directory {
            return Err(Error::InvalidInput("changing the spill directory needs a restart".into()));
        }
        let stores = plan.tenants.len().max(1) as u64;
        let max_connections = connection_limit(stores, DESCRIPTORS_PER_CONNECTION);
        let prepared = plan.tenants.iter().map(|next| self.prepare(next, plan.limit_bytes));
        let prepared = prepared.collect::<Result<Vec<_>>>()?;

        self.budget.set_pool(plan.pool_bytes());
        let mut before = std::mem::take(&mut self.running);
        let mut ended = Vec::new();
        for (next, prepared) in plan.tenants.iter().zip(prepared) {
            let (tenant, endpoint) = match (before.remove(&next.socket), prepared) {
                (None, Prepared::New(tenant, endpoint)) => (tenant, endpoint),
                (Some(old), Prepared::Replacement(tenant)) => {
                    ended.push((old.plan.name, old.tenant, "it was renamed or lost a uid"));
                    (tenant, old.endpoint)
                }
                (Some(old), _) => (old.tenant, old.endpoint),
                (None, _) => continue,
            };
            let running = Running { plan: next.clone(), tenant, endpoint };
            self.running.insert(next.socket.clone(), running);
        }
        let removed = before.into_values();
        ended.extend(
            removed.map(|old| (old.plan.name, old.tenant, "its socket is no longer listed")),
        );
        end_all(ended.iter().map(|(_, tenant, _)| tenant), END_TIMEOUT);
        for (name, _, why) in &ended {
            tracing::warn!("the store of tenant {name} has ended: {why}");
        }
        for Running { plan: TenantConfig { name, quota, users, .. }, tenant, endpoint } in
            self.running.values()
        {
            let (quota, retain) = (*quota, plan.retain);
            tenant.set_terms(Terms {
                quota,
                retain,
                spill_limit_bytes: plan.spill_limit_bytes(quota),
                users: users.clone(),
                max_connections,
            });
            if let Err(error) = endpoint.open_to(users) {
                tracing::error!("tenant {name}: {error}");
            }
        }
        Ok(())
    }

    fn prepare(&self, next: &TenantConfig, limit_bytes: u64) -> Result<Prepared> {
        let tenant = |endpoint: &Endpoint| {
            // Sized for any limit that a reload could reasonably set.
            let most_bytes = limit_bytes.max(Gauge::of_this_process().capacity_bytes());
            let config = Config::default().limit(Size(most_bytes));
            let config = self.spill_directory.iter().fold(config, Config::spill_dir);
            let premises = Premises { listener: endpoint.listener.clone(), config };
            Tenant::prepare(&next.name, &self.budget, self.started, premises)
        };
        match self.running.get(&next.socket) {
            Some(running) if running.plan.can_become(next) => Ok(Prepared::Same),
            Some(running) => tenant(&running.endpoint).map(Prepared::Replacement),
            None => {
                let endpoint = Endpoint::bind(&next.socket, &next.users)?;
                Ok(Prepared::New(tenant(&endpoint)?, endpoint))
            }
        }
    }
}

enum Prepared {
    Same,
    /// A new store at a socket that is listening already.
    Replacement(Tenant),
    New(Tenant, Endpoint),
}

fn end_all<'a>(tenants: impl Iterator<Item = &'a Tenant> + Clone, timeout: Duration) {
    tenants.clone().for_each(Tenant::end);
    let deadline = Instant::now() + timeout;
    tenants.for_each(|tenant| tenant.await_end(deadline));
}

impl Drop for Node {
    fn drop(&mut self) {
        end_all(self.running.values().map(|running| &running.tenant), WIND_UP_TIMEOUT);
    }
}
