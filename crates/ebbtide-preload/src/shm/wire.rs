//! Between a job's processes and its holder: a connection, one request, and its reply.
//!
//! Files travel as `O_PATH` descriptors. Those give no access until they are opened again, when
//! the kernel checks the file's owner and mode, and closing one drops no record lock.

use core::mem::MaybeUninit;

use arrayvec::ArrayVec;
use rustix::fd::{BorrowedFd, OwnedFd};
use rustix::io::{Errno, IoSlice, IoSliceMut, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix,
};

use super::names::JobId;
use crate::sys::text::Text;

/// What a descriptor may grow by between two requests. The holder's margin covers it.
pub const CREDIT_BYTES: u64 = 1 << 20;

/// Every message is this long.
pub type Words = [u64; 4];
/// The descriptors that came with one.
pub type Attached = ArrayVec<OwnedFd, 2>;

/// What a holder is asked. All but `Find` need the job's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    /// Keep the attached file for as long as the attached marker has a name.
    Hold,
    /// Send the file that has this token, and its marker.
    Find(u128),
    /// May the attached file take this much more memory?
    Admit {
        /// How much.
        bytes: u64,
        /// They are being backed until the connection ends, as opposed to becoming holes.
        is_backing: bool,
    },
    /// Send the capacity and the free bytes under the caller's nearest limit.
    Room,
    /// The main process has loaded the library, and will say if it exits.
    Started,
    /// The main process exits with this status.
    Exiting(u8),
    /// The main process is about to run another program.
    Replacing,
}

impl Request {
    /// As it is sent.
    pub fn encode(self, key: u64) -> Words {
        let half = |half: u128| u64::try_from(half & u128::from(u64::MAX)).unwrap_or(0);
        match self {
            Self::Hold => [1, key, 0, 0],
            Self::Find(token) => [2, 0, half(token >> 64), half(token)],
            Self::Admit { bytes, is_backing } => [3, key, bytes, is_backing.into()],
            Self::Room => [4, key, 0, 0],
            Self::Started => [5, key, 0, 0],
            Self::Exiting(status) => [6, key, status.into(), 0],
            Self::Replacing => [7, key, 0, 0],
        }
    }

    /// `None` for nonsense, and for the wrong key.
    pub fn decode([kind, given_key, first, second]: Words, key: u64) -> Option<Self> {
        Some(match kind {
            2 => Self::Find(u128::from(first) << 64 | u128::from(second)),
            _ if given_key != key => return None,
            1 => Self::Hold,
            3 => Self::Admit { bytes: first, is_backing: second != 0 },
            4 => Self::Room,
            5 => Self::Started,
            6 => Self::Exiting(first.try_into().ok()?),
            7 => Self::Replacing,
            _ => return None,
        })
    }
}

/// A reply is an error number, or two figures.
pub fn encode_reply(reply: Result<[u64; 2]>) -> Words {
    match reply {
        Ok([first, second]) => [0, first, second, 0],
        Err(error) => [error.raw_os_error().unsigned_abs().into(), 0, 0, 0],
    }
}

pub(super) fn decode_reply([error, first, second, _]: Words) -> Result<[u64; 2]> {
    match i32::try_from(error) {
        Ok(0) => Ok([first, second]),
        Ok(error @ 1..4096) => Err(Errno::from_raw_os_error(error)),
        _ => Err(Errno::PROTO),
    }
}

/// Where the holder of `job` listens.
pub fn address(job: JobId) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(Text::<64>::format(format_args!("{job}"))?.bytes())
}

/// Sends one message, with up to two descriptors.
pub fn send(socket: BorrowedFd<'_>, words: Words, attached: &[BorrowedFd<'_>]) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !attached.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(attached));
    }
    let words = words.map(u64::to_ne_bytes);
    let bytes = [IoSlice::new(words.as_flattened())];
    let send = || rustix::net::sendmsg(socket, &bytes, &mut control, SendFlags::NOSIGNAL);
    rustix::io::retry_on_intr(send).map(drop)
}

/// Takes a message that has arrived. The end of the connection is `ECONNRESET`.
pub fn receive(socket: BorrowedFd<'_>) -> Result<(Words, Attached)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut words = [[0; 8]; 4];
    let bytes = &mut [IoSliceMut::new(words.as_flattened_mut())];
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let received = rustix::net::recvmsg(socket, bytes, &mut control, flags)?;
    let mut attached = Attached::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(descriptors) = message {
            descriptors.for_each(|descriptor| drop(attached.try_push(descriptor)));
        }
    }
    if received.bytes != size_of::<Words>() {
        return Err(Errno::CONNRESET);
    }
    Ok((words.map(u64::from_ne_bytes), attached))
}
