//! A node-wide store: tenants that share a budget, and nothing else.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_memory::Gauge;

use super::endpoint::Endpoint;
use super::event_loop::{WIND_UP_TIMEOUT, connection_limit};
use super::lease::Terms;
use super::tenant::{Premises, Tenant};
use crate::keeper::Config;
use crate::keeper::core::Budget;
use crate::protocol::{NodeConfig, RunningNode, TenantConfig};
use crate::{Result, Size};

/// A store that a reload ends goes on giving its memory back after this.
const END_TIMEOUT: Duration = Duration::from_secs(2);
/// A welcome carries two descriptors, which count against our limit until they are received.
const DESCRIPTORS_PER_CONNECTION: u64 = 2;

/// A tenant, and the socket at which it is served.
struct Served {
    tenant: Tenant,
    endpoint: Endpoint,
}

enum Prepared {
    Same,
    /// A new store at a socket that is listening already.
    Replacement(Tenant),
    New(Served),
}

/// Its tenants are served, each by a thread, until it is dropped.
pub struct Node {
    budget: Budget,
    started: Instant,
    running: Arc<RunningNode>,
    /// By socket.
    served: BTreeMap<PathBuf, Served>,
}

impl Node {
    /// Starts a store for each tenant.
    pub fn start(config: &NodeConfig) -> Result<Self> {
        let (budget, served) = Default::default();
        let owner = rustix::process::geteuid().as_raw();
        let empty = NodeConfig { tenants: Vec::new(), ..config.clone() };
        let running = Arc::new(RunningNode { owner, config: empty });
        let mut node = Self { budget, started: Instant::now(), running, served };
        node.apply(config)?;
        Ok(node)
    }

    /// The configuration in force.
    pub fn running(&self) -> &RunningNode {
        &self.running
    }

    /// Ends the stores that [`RunningNode::endings`] names. Changes nothing if it fails.
    pub fn apply(&mut self, config: &NodeConfig) -> Result<()> {
        self.running.check_change(config)?;
        let before = self.running.clone();
        let endings = before.endings(config);
        let ends = |next: &TenantConfig| endings.iter().any(|(old, _)| old.socket == next.socket);
        let prepared = config.tenants.iter().map(|next| self.prepare(config, next, ends(next)));
        let prepared = prepared.collect::<Result<Vec<_>>>()?;

        self.running = Arc::new(RunningNode { owner: before.owner, config: config.clone() });
        self.budget.set_pool(config.pool_bytes());
        let mut unlisted = std::mem::take(&mut self.served);
        let mut ended = Vec::new();
        for (next, prepared) in config.tenants.iter().zip(prepared) {
            let served = match (unlisted.remove(&next.socket), prepared) {
                (None, Prepared::New(served)) => served,
                (Some(old), Prepared::Replacement(tenant)) => {
                    ended.push(old.tenant);
                    Served { tenant, endpoint: old.endpoint }
                }
                (Some(old), _) => old,
                (None, _) => continue,
            };
            self.served.insert(next.socket.clone(), served);
        }
        ended.extend(unlisted.into_values().map(|old| old.tenant));
        end_all(ended.iter(), END_TIMEOUT);
        for (old, why) in endings {
            tracing::warn!("the store of tenant {} has ended: {why}", old.name);
        }
        self.set_terms();
        Ok(())
    }

    fn set_terms(&self) {
        let config = &self.running.config;
        let stores = config.tenants.len().max(1) as u64;
        let max_connections = connection_limit(stores, DESCRIPTORS_PER_CONNECTION);
        for TenantConfig { name, socket, quota, users } in &config.tenants {
            let Some(Served { tenant, endpoint }) = self.served.get(socket) else { continue };
            tenant.set_terms(Terms {
                quota: *quota,
                spill_limit_bytes: config.spill_limit_bytes(*quota),
                users: users.clone(),
                max_connections,
                node: self.running.clone(),
            });
            if let Err(error) = endpoint.open_to(users) {
                tracing::error!("tenant {name}: {error}");
            }
        }
    }

    fn prepare(&self, node: &NodeConfig, next: &TenantConfig, ends: bool) -> Result<Prepared> {
        let tenant = |endpoint: &Endpoint| {
            // Sized for any limit that a reload could reasonably set.
            let most_bytes = node.limit_bytes.max(Gauge::of_this_process().capacity_bytes());
            let config = Config::default().limit(Size(most_bytes));
            let config = node.spill_directory().iter().fold(config, Config::spill_dir);
            let premises = Premises { listener: endpoint.listener.clone(), config };
            Tenant::prepare(&next.name, &self.budget, self.started, premises)
        };
        match self.served.get(&next.socket) {
            Some(served) if ends => tenant(&served.endpoint).map(Prepared::Replacement),
            Some(_) => Ok(Prepared::Same),
            None => {
                let endpoint = Endpoint::bind(&next.socket, &next.users)?;
                Ok(Prepared::New(Served { tenant: tenant(&endpoint)?, endpoint }))
            }
        }
    }
}

fn end_all<'a>(tenants: impl Iterator<Item = &'a Tenant> + Clone, timeout: Duration) {
    tenants.clone().for_each(Tenant::end);
    let deadline = Instant::now() + timeout;
    tenants.for_each(|tenant| tenant.await_end(deadline));
}

impl Drop for Node {
    fn drop(&mut self) {
        end_all(self.served.values().map(|served| &served.tenant), WIND_UP_TIMEOUT);
    }
}
