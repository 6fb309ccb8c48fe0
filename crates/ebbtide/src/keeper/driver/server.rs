//! A store at a path, which outlives its jobs.

use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use super::endpoint::Endpoint;
use super::event_loop::{Lifetime, keep};
use crate::Result;
use crate::keeper::Config;

/// A store with one tenant. Its socket is removed on drop.
pub struct Server {
    config: Config,
    endpoint: Endpoint,
}

impl Server {
    /// Replaces a dead store's socket. Of several that start at once, exactly one succeeds.
    pub fn bind(path: &Path, config: Config) -> Result<Self> {
        config.check()?;
        Ok(Self { config, endpoint: Endpoint::bind(path, &[])? })
    }

    /// Keeps the store until `stop` is readable.
    pub fn serve_until(self, stop: BorrowedFd<'_>) -> Result<()> {
        keep(self.endpoint.listener.as_fd(), &self.config, None, Lifetime::Until(stop))
    }
}
