//! How one process tells another where a store is, such that it can be found without its keeper.

use std::os::fd::OwnedFd;

use serde::{Deserialize, Serialize};

use super::link::{Files, Link};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::protocol::{Address, Welcome};
use crate::sys::{CheckedFd, FileId, open_file_of};
use crate::{Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) enum StoreFile {
    Arena,
    Table,
}

/// Includes a private store's secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Locator {
    pub(crate) welcome: Welcome,
    address: Vec<u8>,
    files: [FileId; 2],
    /// A member that is expected to outlast the message, and so to have the files open.
    holder_pid: u32,
}

impl Locator {
    pub(super) fn new(welcome: Welcome, address: &Address, files: &Files, holder_pid: u32) -> Self {
        let files = [files.arena.id(), files.table.id()];
        Self { welcome, address: address.to_bytes(), files, holder_pid }
    }

    /// Starts with the store's id, which is all that a member needs.
    pub fn to_bytes(&self) -> Vec<u8> {
        postcard::to_extend(self, self.welcome.store_id.to_le_bytes().to_vec()).unwrap_or_default()
    }

    /// The id of the store that [`Self::to_bytes`] gave `bytes` for.
    #[inline]
    pub fn store_id_in(bytes: &[u8]) -> Option<u64> {
        bytes.first_chunk().copied().map(u64::from_le_bytes)
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes.get(8..).unwrap_or_default())
            .map_err(|_| Error::Protocol("not the whereabouts of a store".into()))
    }

    pub(crate) fn address(&self) -> Address {
        Address::from_bytes(&self.address)
    }

    /// Asks the keeper for the files. Fails if it is not the same store's.
    pub(crate) fn dial(&self, deadline: Deadline<'_>) -> Result<(Link, Files)> {
        let address = self.address();
        let dialled = Link::dial(&address, deadline, &mut None)?;
        if dialled.welcome.store_id != self.welcome.store_id {
            return Err(Error::StoreGone(format!(
                "the store at {address} has been restarted since"
            )));
        }
        dialled.into_membership(&address)
    }

    /// Opens a file through the holder's `/proc`, which takes one descriptor and no keeper.
    pub(crate) fn open_from_holder(&self, file: StoreFile) -> Result<OwnedFd> {
        open_file_of(self.holder_pid, self.files[file as usize])
            .context("open the store through the process that sent its whereabouts")
    }

    pub(super) fn files_from_holder(&self) -> Result<Files> {
        let open = |file| CheckedFd::new(self.open_from_holder(file)?).context("keep a file");
        Ok(Files { arena: open(StoreFile::Arena)?, table: open(StoreFile::Table)? })
    }
}
