//! The keeper of a private store, started by the first process that needs it.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use super::event_loop::{Lifetime, keep};
use crate::error::Context;
use crate::keeper::Config;
use crate::protocol::{GREETING, Refusal, Reply, Secret, Shortage, encode};
use crate::sys::process::{ProcessId, run_detached};
use crate::sys::socket;
use crate::{Error, Result, logging};

/// Carries [`Orders`] to the new keeper. A command line would show the secret to every user.
pub(crate) const ORDERS_VARIABLE: &str = "EBBTIDE_KEEPER_ORDERS";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Orders {
    pub secret: Secret,
    /// The store stays, even with no members, while this runs.
    pub root: Option<ProcessId>,
    pub config: Config,
}

impl Orders {
    pub(crate) fn to_text(&self) -> String {
        let settings = postcard::to_stdvec(&(self.root, &self.config)).unwrap_or_default();
        let settings: String = settings.iter().map(|byte| format!("{byte:02x}")).collect();
        format!("{}-{settings}", self.secret.to_hex())
    }

    pub(crate) fn from_text(text: &str) -> Option<Self> {
        let (secret, hex) = text.split_once('-')?;
        let bytes =
            (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok());
        let (root, config) = postcard::from_bytes(&bytes.collect::<Option<Vec<_>>>()?).ok()?;
        Some(Self { secret: Secret::from_hex(secret.as_bytes())?, root, config })
    }
}

/// Detaches a keeper for the listening socket on standard input, and returns at once.
pub fn become_private_keeper() -> Result<()> {
    let orders = std::env::var(ORDERS_VARIABLE).ok().and_then(|text| Orders::from_text(&text));
    let orders = orders.ok_or_else(|| {
        Error::InvalidInput(
            "keepers are started by a library of the same release; try `ebbtide serve`".into(),
        )
    })?;
    let stdin = std::io::stdin();
    let listener = stdin.as_fd();
    // Otherwise the job's standard error is closed here, so that its reader need not wait for us.
    let stderr = logging::wants_standard_error().then(rustix::stdio::stderr);
    let kept: Vec<_> = std::iter::once(listener).chain(stderr).collect();
    run_detached(&kept, || {
        let _ = rustix::thread::set_name(c"ebbtide-keeper");
        match orders.root {
            Some(root) => tracing::info!("keeping a private store for the job of pid {}", root.pid),
            None => tracing::info!("keeping a private store"),
        }
        if let Err(error) =
            keep(listener, &orders.config, Some(orders.secret), Lifetime::Job(orders.root))
        {
            tracing::error!("the store has failed: {error}");
            tell_waiting_clients(listener, &error);
        }
    })
    .context("detach the keeper")
}

/// A detached keeper has often nowhere else to say why it could not start.
fn tell_waiting_clients(listener: BorrowedFd<'_>, error: &Error) {
    let refusal = Reply::Refused(match error {
        Error::StoreFull(full) => Refusal::Full(Shortage::of(full.limit, full.room_bytes)),
        _ => Refusal::NotStarted(error.to_string()),
    });
    let farewell = [&GREETING[..], &encode(&refusal).unwrap_or_default()].concat();
    while let Ok(client) = rustix::net::accept_with(listener, socket::FLAGS) {
        let _ = socket::wait_readable(client.as_fd(), Duration::from_secs(1));
        let _ = socket::send(client.as_fd(), &farewell, &[]);
    }
}
