//! Asking a holder.

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{self, AddressFamily, Shutdown, SocketFlags, SocketType, sockopt};

use super::names::JobId;
use super::wire::{self, Attached, Request};

/// A holder that is killed or stopped is replaced in far less.
const PATIENCE_SECONDS: i64 = 10;
/// As PID 1 exits, the holder copies the files that it leaves.
const PATIENCE_AT_EXIT_SECONDS: i64 = 120;

pub(super) struct Reply {
    pub figures: [u64; 2],
    pub attached: Attached,
    pub connection: Connection,
}

pub(super) struct Connection(OwnedFd);

impl Drop for Connection {
    /// Closing is not enough if another thread has forked meanwhile.
    fn drop(&mut self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

pub(super) fn ask(job: JobId, key: u64, request: Request, files: &[BorrowedFd]) -> Result<Reply> {
    let mut deaths_left = 3;
    loop {
        match ask_once(job, key, request, files) {
            // The holder died with the request in hand. Its twin has the socket.
            Err(Errno::CONNRESET | Errno::PIPE) if deaths_left > 0 => deaths_left -= 1,
            outcome => return outcome,
        }
    }
}

fn ask_once(job: JobId, key: u64, request: Request, files: &[BorrowedFd]) -> Result<Reply> {
    let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
    let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
    let is_exit = matches!(request, Request::Exiting(_));
    let seconds = if is_exit { PATIENCE_AT_EXIT_SECONDS } else { PATIENCE_SECONDS };
    let address = wire::address(job)?;
    let backlog_wait = core::time::Duration::from_secs(seconds.unsigned_abs());
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(backlog_wait))?;
    retry_on_intr(|| net::connect(&socket, &address))?;
    // Anyone may bind the name of a holder that has gone.
    if crate::sys::peer::of(socket.as_fd())?.uid != job.user {
        return Err(Errno::CONNREFUSED);
    }
    wire::send(socket.as_fd(), request.encode(key), files)?;
    let patience = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let wait = || rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::IN)], Some(&patience));
    if retry_on_intr(wait)? == 0 {
        return Err(Errno::TIMEDOUT);
    }
    let (words, attached) = wire::receive(socket.as_fd())?;
    Ok(Reply { figures: wire::decode_reply(words)?, attached, connection: Connection(socket) })
}
