//! What a reload would do to a running node, and whether it may.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use ebbtide::internal::{Address, Admin, Ending, NodeConfig, RunningNode, TenantConfig};
use ebbtide::{Error, Size};

use crate::failure::Failure;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

fn connect(tenant: &TenantConfig) -> ebbtide::Result<Admin> {
    Admin::connect(&Address::Path(tenant.socket.clone()), ANSWER_TIMEOUT)
}

/// A killed server leaves its sockets behind.
fn is_listening(tenant: &TenantConfig) -> bool {
    UnixStream::connect(&tenant.socket).is_ok()
}

/// The server at any of the file's sockets. An error if there may be one that does not tell.
pub(super) fn find_running(config: &NodeConfig) -> ebbtide::Result<Option<RunningNode>> {
    let mut found = Ok(None);
    for tenant in &config.tenants {
        match connect(tenant).map(|mut admin| admin.node()) {
            Ok(Ok(Some(running))) => return Ok(Some(running)),
            Ok(Ok(None)) => {}
            Err(Error::StoreGone(_)) if !is_listening(tenant) => {}
            Ok(Err(error)) | Err(error) => found = Err(error),
        }
    }
    found
}

/// A store that a reload would end.
pub(super) struct Loss {
    /// Completes "a reload would".
    words: String,
    /// Also if it cannot be asked.
    holds_objects: bool,
}

pub(super) fn losses(running: &RunningNode, next: &NodeConfig) -> Vec<Loss> {
    let loss = |(tenant, why): (&TenantConfig, Ending)| {
        let stats = connect(tenant).and_then(|mut admin| admin.stats());
        let held =
            stats.ok().map(|stats| (stats.objects, Size(stats.live_bytes + stats.spilled_bytes)));
        let contents = match held {
            Some((0, _)) => "which is empty".into(),
            Some((1, size)) => format!("which holds 1 object ({size})"),
            Some((count, size)) => format!("which holds {count} objects ({size})"),
            None => "which does not say what it holds".into(),
        };
        let words = format!("end the store of tenant {}, {contents}: {why}", tenant.name);
        Loss { words, holds_objects: held.is_none_or(|(count, _)| count > 0) }
    };
    running.endings(next).into_iter().map(loss).collect()
}

/// Fails if objects would be lost.
pub(super) fn refuse(losses: &[Loss]) -> Result<(), Failure> {
    let costly = losses.iter().filter(|loss| loss.holds_objects);
    let words: Vec<_> = costly.map(|loss| loss.words.as_str()).collect();
    if words.is_empty() { Ok(()) } else { Err(Failure::WouldLoseObjects(words.join(", and "))) }
}

/// Each completes "a reload would".
pub(super) fn changes(running: &RunningNode, next: &NodeConfig, losses: &[Loss]) -> Vec<String> {
    let (old, endings) = (&running.config, running.endings(next));
    let mut changes: Vec<_> = losses.iter().map(|loss| loss.words.clone()).collect();
    let resize = |what: String, from, to| {
        (from != to).then(|| format!("change {what} from {} to {}", Size(from), Size(to)))
    };
    changes.extend(resize("the node's limit".into(), old.limit_bytes, next.limit_bytes));
    changes.extend((old.retain != next.retain).then(|| "change `retain`".into()));
    changes.extend((old.spill != next.spill).then(|| "change the spill limit".into()));
    for TenantConfig { name, socket, quota, users } in &next.tenants {
        let goes_on = |old: &&TenantConfig| {
            old.socket == *socket && endings.iter().all(|(ended, _)| ended != old)
        };
        let Some(old) = old.tenants.iter().find(goes_on) else {
            changes.push(format!("start an empty store for tenant {name}"));
            continue;
        };
        let own = |what| format!("the {what} of tenant {name}");
        changes.extend(resize(own("reserve"), old.quota.reserve_bytes, quota.reserve_bytes));
        changes.extend(resize(own("limit"), old.quota.limit_bytes, quota.limit_bytes));
        changes.extend((old.users != *users).then(|| format!("add to {}", own("uids"))));
    }
    changes
}
