//! What the raylet tells the world: that it has started, why it stands down, and its figures.

use core::fmt::Write;

use rustix::fd::OwnedFd;
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io;
use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketFlags, SocketType};

use super::doubt::Doubt;
use crate::sys::arguments::Fd;
use crate::sys::text::Text;

/// A memory file that readers find among the raylet's descriptors, for as long as it acts.
/// It has three little-endian words: the store's inode, and its live and returned bytes.
pub(super) struct Figures {
    file: OwnedFd,
    inode: u64,
}

impl Figures {
    pub(super) fn new(inode: u64) -> Result<Self, Doubt> {
        let file = memfd_create(c"ebbtide-ray-1", MemfdFlags::CLOEXEC);
        Ok(Self { file: file.map_err(|error| Doubt::Kernel("make a memory file", error))?, inode })
    }

    pub(super) fn publish(&self, live_bytes: u64, returned_bytes: u64) {
        let words = [self.inode, live_bytes, returned_bytes].map(u64::to_le_bytes);
        let _ = io::pwrite(&self.file, words.as_flattened(), 0);
    }
}

/// Tells the process that `run` left watching, which otherwise says that no node was started.
pub(super) fn announce(watcher: &[u8]) -> io::Result<usize> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    net::sendto(
        socket,
        b"raylet",
        SendFlags::DONTWAIT,
        &SocketAddrUnix::new_abstract_name(watcher)?,
    )
}

pub(super) fn say(doubt: &Doubt) {
    let Ok(mut line) = Text::<256>::of(&[]) else { return };
    let _ =
        writeln!(line, "ebbtide: --ray leaves this node as it is, keeping its memory: {doubt}.");
    let _ = Fd::STDERR.get().map(|stderr| io::write(stderr, line.bytes()));
}
