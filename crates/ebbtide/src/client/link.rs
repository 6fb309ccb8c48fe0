//! One connection to a keeper.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::Errno;

use crate::deadline::{Deadline, SLICE};
use crate::error::Context;
use crate::excerpt::excerpt;
use crate::protocol::{Address, GREETING, Inbox, Reply, Request, Side, Welcome, encode};
use crate::sys::{self, CheckedFd, socket};
use crate::{Error, Result};

/// Counted in slices rather than by the clock, so that a job that was suspended does not give
/// up the moment it resumes.
const SLICES_UNTIL_UNRESPONSIVE: u32 = 300;
const DIAL_TRIES: u32 = 50;
const DIAL_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(super) struct Link {
    socket: CheckedFd,
    inbox: Inbox,
}

#[derive(Debug)]
pub(super) struct Files {
    pub arena: CheckedFd,
    pub table: CheckedFd,
}

pub(super) struct Dialled {
    pub link: Link,
    pub welcome: Welcome,
    /// `None` for an observer.
    pub files: Option<Files>,
}

pub(super) enum Failure {
    /// The keeper closed the connection without acting on the request.
    HungUp,
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

pub(super) fn unexpected(reply: &Reply) -> Error {
    Error::Protocol(format!("unexpected reply from the store: {reply:?}"))
}

pub(super) fn no_store_at(address: &Address, why: impl std::fmt::Display) -> Error {
    let advice = match address {
        Address::Path(_) => "Check the path, or start one with `ebbtide serve`.",
        _ => "A private store ends with its job, and is reachable only in its network namespace.",
    };
    Error::StoreGone(format!("no store at {}: {why}. {advice}", excerpt(address)))
}

impl Link {
    pub(super) fn dial(address: &Address, deadline: Deadline<'_>) -> Result<Dialled> {
        for attempt in 0..DIAL_TRIES {
            match address.connect() {
                Ok(socket) => match Self::shake_hands(socket, address, deadline) {
                    Ok(dialled) => return Ok(dialled),
                    Err(Failure::Other(error)) => return Err(error),
                    Err(Failure::HungUp) => {}
                },
                // The backlog is full.
                Err(Errno::AGAIN) => {}
                Err(Errno::ACCESS | Errno::PERM) => {
                    return Err(Error::AccessDenied(format!(
                        "this user may not open {}",
                        excerpt(address)
                    )));
                }
                Err(errno @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(errno).context("open a socket");
                }
                Err(errno) => return Err(no_store_at(address, errno)),
            }
            deadline.check()?;
            std::thread::sleep(DIAL_PAUSE * attempt.min(1));
        }
        Err(no_store_at(address, "it keeps hanging up"))
    }

    fn shake_hands(
        socket: OwnedFd,
        address: &Address,
        deadline: Deadline<'_>,
    ) -> Result<Dialled, Failure> {
        let socket = CheckedFd::new(socket).context("keep a socket")?;
        let secret = if let Address::Private(secret) = address { Some(*secret) } else { None };
        let impostor =
            || Error::AccessDenied(format!("what listens at {address} is not this job's store"));
        if !matches!(address, Address::Path(_)) {
            let owner = socket.get().and_then(socket::peer_uid).context("identify the store")?;
            let user = rustix::process::geteuid().as_raw();
            if owner != user {
                let why = format!(
                    "{address} belongs to user {owner}, and this process runs as user {user}"
                );
                return Err(Error::AccessDenied(why).into());
            }
        }
        let mut link = Self { socket, inbox: Inbox::default() };
        let ours = sys::random().context("get random bytes")?;
        let hello = [&GREETING[..], &encode(&Request::Hello { challenge: ours })?].concat();
        let (proof, theirs) = match link.exchange(&hello, None, deadline)? {
            Reply::Challenge { proof, challenge } => (proof, challenge),
            other => return Err(unexpected(&other).into()),
        };
        if secret
            .is_some_and(|secret| !proof.is_some_and(|p| secret.verify(Side::Keeper, &ours, &p)))
        {
            return Err(impostor().into());
        }
        let join = encode(&Request::Join {
            proof: secret.map(|secret| secret.prove(Side::Member, &theirs)),
        })?;
        let mut fds = Vec::new();
        let welcome = match link.exchange(&join, Some(&mut fds), deadline)? {
            Reply::Welcome(welcome) => welcome,
            other => return Err(unexpected(&other).into()),
        };
        let files = match <[OwnedFd; 2]>::try_from(fds).map(|fds| fds.map(CheckedFd::new)) {
            Ok([Ok(arena), Ok(table)]) => Some(Files { arena, table }),
            _ if !welcome.is_member => None,
            _ => Err(Errno::MFILE).context("receive the store's files")?,
        };
        Ok(Dialled { link, welcome, files })
    }

    /// After a failure the link is out of step, and must be dropped.
    pub(super) fn call(
        &mut self,
        request: &Request,
        deadline: Deadline<'_>,
    ) -> Result<Reply, Failure> {
        self.exchange(&encode(request)?, None, deadline)
    }

    fn exchange(
        &mut self,
        message: &[u8],
        mut fds: Option<&mut Vec<OwnedFd>>,
        deadline: Deadline<'_>,
    ) -> Result<Reply, Failure> {
        let socket = self.socket.get().map_err(|_| Failure::HungUp)?;
        // If this fails, the keeper's reason may still be there to read.
        let _ = socket::send(socket, message, &[]).inspect_err(|_| {
            let _ = rustix::net::shutdown(socket, rustix::net::Shutdown::Write);
        });
        let mut silent_slices = 0;
        loop {
            match self.inbox.next()? {
                Some(Reply::Refused(refusal)) => return Err(Error::from(refusal).into()),
                Some(reply) => return Ok(reply),
                None => {}
            }
            match socket::wait_readable(socket, SLICE) {
                Ok(true) => {
                    socket::receive(socket, &mut self.inbox.bytes, fds.as_deref_mut())
                        .map_err(|_| Failure::HungUp)?;
                    continue;
                }
                Ok(false) => silent_slices += 1,
                Err(Errno::INTR) => {}
                Err(errno) => Err(errno).context("wait for the store")?,
            }
            deadline.check()?;
            if silent_slices == SLICES_UNTIL_UNRESPONSIVE {
                let silence = (SLICE * silent_slices).as_secs();
                let why =
                    format!("the store's keeper has not answered for {silence} s. Is it stopped?");
                return Err(Error::StoreGone(why).into());
            }
        }
    }
}
