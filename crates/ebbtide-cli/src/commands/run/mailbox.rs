//! The watcher's socket, to which the job's processes send a datagram for each thing to report.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SocketAddrAny};

const MOST_LETTER_BYTES: usize = 4096;

pub(super) struct Letter {
    pub text: String,
    pub pid: u32,
    pub file: Option<OwnedFd>,
    /// Anyone in the network namespace can write to us, and so ask.
    pub is_from_owner: bool,
    /// A job that root started may have changed its user.
    pub is_from_job: bool,
    sender: Option<SocketAddrAny>,
}

pub(super) struct Mailbox(UnixDatagram);

impl Mailbox {
    pub(super) fn bind(name: &str) -> io::Result<Self> {
        let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        socket.set_nonblocking(true)?;
        net::sockopt::set_socket_passcred(&socket, true)?;
        Ok(Self(socket))
    }

    pub(super) fn take(&self) -> Option<Letter> {
        let mut text = [0; MOST_LETTER_BYTES];
        let mut space =
            [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1), ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut text)];
        let got = net::recvmsg(&self.0, buffers, &mut control, RecvFlags::CMSG_CLOEXEC).ok()?;
        let (mut credentials, mut file) = (None, None);
        for message in control.drain() {
            match message {
                RecvAncillaryMessage::ScmCredentials(given) => credentials = Some(given),
                RecvAncillaryMessage::ScmRights(files) => file = files.last(),
                _ => {}
            }
        }
        let (ours, theirs) = (rustix::process::getuid(), credentials.map(|given| given.uid));
        let is_from_owner = theirs.is_some_and(|uid| uid == ours || uid.is_root());
        Some(Letter {
            text: String::from_utf8_lossy(&text[..got.bytes.min(MOST_LETTER_BYTES)]).into(),
            pid: credentials.map_or(0, |given| given.pid.as_raw_pid().unsigned_abs()),
            file,
            is_from_owner,
            is_from_job: is_from_owner || ours.is_root(),
            sender: got.address,
        })
    }

    pub(super) fn answer(&self, letter: &Letter, answer: &[u8]) {
        if let Some(sender) = &letter.sender {
            let _ = net::sendto(&self.0, answer, net::SendFlags::NOSIGNAL, sender);
        }
    }

    pub(super) fn close(&self) {
        let _ = self.0.shutdown(std::net::Shutdown::Read);
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
