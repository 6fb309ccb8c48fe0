//! One connection to a keeper.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use crate::deadline::{Deadline, SLICE};
use crate::error::Context;
use crate::excerpt::excerpt;
use crate::protocol::{Address, GREETING, Inbox, Reply, Request, Side, Welcome, encode};
use crate::sys::{self, CheckedFd, socket};
use crate::{Error, Result};

/// How long past its deadline a call waits for an answer.
const GRACE: Duration = Duration::from_millis(800);
/// How long any call does.
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const DIAL_TRIES: u32 = 40;
const DIAL_PAUSE: Duration = Duration::from_millis(20);

#[derive(Debug)]
pub(crate) struct Link {
    socket: CheckedFd,
    inbox: Inbox,
}

#[derive(Debug)]
pub(crate) struct Files {
    pub arena: CheckedFd,
    pub table: CheckedFd,
}

pub(crate) struct Dialled {
    pub link: Link,
    pub welcome: Welcome,
    /// `None` for an observer.
    pub files: Option<Files>,
}

impl Dialled {
    /// Fails for an observer.
    pub(crate) fn into_membership(self, address: &Address) -> Result<(Link, Files)> {
        let files = self.files.ok_or_else(|| {
            Error::AccessDenied(match address {
                Address::Path(_) => format!(
                    "user {} is not among the uids of the tenant at {address}, and as a client gets statistics only",
                    rustix::process::geteuid().as_raw()
                ),
                _ => format!("without its job's secret, {address} gives statistics only"),
            })
        })?;
        Ok((self.link, files))
    }
}

pub(crate) enum Failure {
    /// The keeper closed the connection without acting on the request.
    HungUp,
    /// It did not answer in time, and may yet act on the request.
    Silent,
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::HungUp => Self::keeper_died(),
            Failure::Silent => silent_keeper(),
            Failure::Other(error) => error,
        }
    }
}

pub(crate) fn silent_keeper() -> Error {
    Error::StoreGone("the store's keeper has not answered in time. Is it stopped?".into())
}

pub(crate) fn unexpected(reply: &Reply) -> Error {
    Error::Protocol(format!("unexpected reply from the store: {reply:?}"))
}

pub(crate) fn no_store_at(address: &Address, why: impl std::fmt::Display) -> Error {
    let advice = match address {
        Address::Path(_) => "Check the path, or start one with `ebbtide serve`.",
        _ => "A private store ends with its job, and is reachable only in its network namespace.",
    };
    Error::StoreGone(format!("no store at {}: {why}. {advice}", excerpt(address)))
}

impl Link {
    /// If the keeper does not answer, the connection is left in `unanswered`.
    pub(crate) fn dial(
        address: &Address,
        deadline: Deadline<'_>,
        unanswered: &mut Option<Self>,
    ) -> Result<Dialled> {
        for attempt in 0..DIAL_TRIES {
            match address.connect() {
                Ok(socket) => {
                    let socket = CheckedFd::new(socket).context("keep a socket")?;
                    let mut link = Self { socket, inbox: Inbox::default() };
                    match link.shake_hands(address, deadline) {
                        Ok((welcome, files)) => return Ok(Dialled { link, welcome, files }),
                        Err(Failure::HungUp) => {}
                        Err(Failure::Silent) => {
                            *unanswered = Some(link);
                            return Err(silent_keeper());
                        }
                        Err(Failure::Other(error)) => return Err(error),
                    }
                }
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
        &mut self,
        address: &Address,
        deadline: Deadline<'_>,
    ) -> Result<(Welcome, Option<Files>), Failure> {
        let secret = if let Address::Private(secret) = address { Some(*secret) } else { None };
        let impostor =
            || Error::AccessDenied(format!("what listens at {address} is not this job's store"));
        if !matches!(address, Address::Path(_)) {
            let owner =
                self.socket.get().and_then(socket::peer_uid).context("identify the store")?;
            let user = rustix::process::geteuid().as_raw();
            if owner != user {
                let why = format!(
                    "{address} belongs to user {owner}, and this process runs as user {user}"
                );
                return Err(Error::AccessDenied(why).into());
            }
        }
        let ours = sys::random().context("get random bytes")?;
        let hello = [&GREETING[..], &encode(&Request::Hello { challenge: ours })?].concat();
        let (proof, theirs) = match self.exchange(&hello, None, deadline)? {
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
        let welcome = match self.exchange(&join, Some(&mut fds), deadline)? {
            Reply::Welcome(welcome) => welcome,
            other => return Err(unexpected(&other).into()),
        };
        let files = match <[OwnedFd; 2]>::try_from(fds).map(|fds| fds.map(CheckedFd::new)) {
            Ok([Ok(arena), Ok(table)]) => Some(Files { arena, table }),
            _ if !welcome.is_member => None,
            _ => Err(Errno::MFILE).context("receive the store's files")?,
        };
        Ok((welcome, files))
    }

    /// Whether the keeper has sent something or hung up, or the program has closed the socket.
    pub(crate) fn has_news(&self) -> bool {
        let is_readable = |socket| socket::wait_readable(socket, Duration::ZERO) == Ok(true);
        self.socket.get().map_or(true, is_readable)
    }

    /// After a failure the link is out of step, and must be dropped.
    pub(crate) fn call(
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
        let (mut silence, mut overdue) = (Duration::ZERO, Duration::ZERO);
        loop {
            match self.inbox.next()? {
                Some(Reply::Refused(refusal)) => return Err(Error::from(refusal).into()),
                Some(reply) => return Ok(reply),
                None => {}
            }
            let began = Instant::now();
            match socket::wait_readable(socket, SLICE) {
                Ok(true) => {
                    socket::receive(socket, &mut self.inbox.bytes, fds.as_deref_mut())
                        .map_err(|_| Failure::HungUp)?;
                    continue;
                }
                Ok(false) | Err(Errno::INTR) => {}
                Err(errno) => Err(errno).context("wait for the store")?,
            }
            // Not the clock's time, or a job that was suspended would give up as it resumes.
            let waited = began.elapsed().min(2 * SLICE);
            silence += waited;
            overdue += if deadline.is_over() { waited } else { Duration::ZERO };
            deadline.check()?;
            if overdue >= GRACE || silence >= LONGEST_SILENCE {
                return Err(Failure::Silent);
            }
        }
    }
}
