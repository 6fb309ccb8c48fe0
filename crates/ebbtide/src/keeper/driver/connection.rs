//! One client's socket: the handshake, and then one request at a time.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::io::Errno;

use super::host::Files;
use crate::keeper::core::Millis;
use crate::protocol::{
    GREETING, Inbox, Nonce, Refusal, Reply, Request, RunningNode, Secret, Side, Welcome, encode,
};
use crate::sys::{self, socket};

const HANDSHAKE_MS: Millis = 30_000;

/// What a client must show, and what it then gets.
pub(super) struct Door<'a> {
    pub files: &'a Files,
    pub secret: Option<Secret>,
    /// A tenant's users. Without any, the store is its owner's.
    pub users: Vec<u32>,
    pub node: Option<Arc<RunningNode>>,
}

/// The connection is to be closed. The client has been told why, if it is listening.
pub(super) struct Closed(pub Option<Refusal>);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    New,
    Challenged(Nonce),
    /// The user of a private store, without its secret.
    Observer,
    /// Root or the server's user, at a tenant that is not theirs.
    Administrator,
    Member,
}

impl Stage {
    /// Whether the core is to get the request.
    fn allows(self, request: &Request) -> bool {
        match request {
            Request::Stats | Request::Inventory { .. } => {
                matches!(self, Self::Observer | Self::Administrator | Self::Member)
            }
            Request::List { .. } | Request::Delete { .. } | Request::Trim => {
                matches!(self, Self::Administrator | Self::Member)
            }
            _ => self == Self::Member,
        }
    }
}

pub(super) struct Connection {
    socket: OwnedFd,
    inbox: Inbox,
    stage: Stage,
    may_join: bool,
    /// Whether it is the server's user or root.
    is_in_charge: bool,
    awaits_reply: bool,
    heard_at: Millis,
}

impl Door<'_> {
    pub(super) fn admit(&self, socket: OwnedFd, now: Millis) -> Result<Connection, Closed> {
        // Sent before anything is read, so that a client of any version learns ours.
        socket::send(socket.as_fd(), &GREETING, &[]).map_err(|_| Closed(None))?;
        let peer = socket::peer_uid(socket.as_fd()).map_err(|_| Closed(None))?;
        let owner = rustix::process::geteuid().as_raw();
        let is_in_charge = peer == owner || (peer == 0 && self.secret.is_none());
        let may_join = self.users.contains(&peer) || (self.users.is_empty() && is_in_charge);
        let (inbox, stage) = (Inbox::default(), Stage::New);
        let connection = Connection {
            socket,
            inbox,
            stage,
            may_join,
            is_in_charge,
            awaits_reply: false,
            heard_at: now,
        };
        if may_join || is_in_charge {
            return Ok(connection);
        }
        Err(connection.refuse(Refusal::AccessDenied(match self.users.is_empty() {
            true => {
                format!("the store belongs to user {owner}, and this process runs as user {peer}")
            }
            false => format!("user {peer} is not among the uids of this tenant"),
        })))
    }
}

impl Connection {
    /// `None` while closing it would lose a reply.
    pub(super) fn idle_since(&self) -> Option<Millis> {
        (!self.awaits_reply).then_some(self.heard_at)
    }

    /// Returns the socket if our descriptors may still be waiting in it. The kernel counts those
    /// against a limit that all tenants share, even after we close our end.
    pub(super) fn close(self) -> Option<OwnedFd> {
        let lingers = self.stage == Stage::Member && socket::has_unread(self.socket.as_fd());
        lingers.then(|| {
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
            self.socket
        })
    }

    pub(super) fn has_stalled(&self, now: Millis) -> bool {
        self.stage != Stage::Member && self.heard_at + HANDSHAKE_MS < now
    }

    /// Reads what has arrived, and returns a request for the core once one is complete.
    pub(super) fn read(&mut self, door: &Door<'_>, now: Millis) -> Result<Option<Request>, Closed> {
        socket::receive(self.socket.as_fd(), &mut self.inbox.bytes, None)
            .map_err(|_| Closed(None))?;
        self.heard_at = now;
        let request =
            self.inbox.next().map_err(|error| self.refuse(Refusal::Protocol(error.to_string())))?;
        let Some(request) = request else { return Ok(None) };
        if self.awaits_reply || !self.inbox.bytes.is_empty() {
            return Err(self.refuse(Refusal::Protocol("send one request at a time".into())));
        }
        match (self.stage, request) {
            (Stage::Member | Stage::Administrator, Request::Node) => {
                if !self.is_in_charge {
                    let why = "only root and the server's user may see its configuration";
                    return Err(self.refuse(Refusal::AccessDenied(why.into())));
                }
                self.send(&Reply::Node(door.node.as_deref().cloned()), &[])?;
            }
            (stage, request) if stage.allows(&request) => {
                self.awaits_reply = true;
                return Ok(Some(request));
            }
            (Stage::New, Request::Hello { challenge }) => {
                let proof = door.secret.map(|secret| secret.prove(Side::Keeper, &challenge));
                let challenge = sys::random().map_err(|_| Closed(None))?;
                self.stage = Stage::Challenged(challenge);
                self.send(&Reply::Challenge { proof, challenge }, &[])?;
            }
            (Stage::Challenged(challenge), Request::Join { proof }) => {
                let is_proven = |secret: Secret| {
                    proof.is_some_and(|p| secret.verify(Side::Member, &challenge, &p))
                };
                let is_member = self.may_join && door.secret.is_none_or(is_proven);
                self.stage = match door.secret {
                    _ if is_member => Stage::Member,
                    Some(_) => Stage::Observer,
                    None => Stage::Administrator,
                };
                let files = [door.files.arena.as_fd(), door.files.table.as_fd()];
                self.send(
                    &Reply::Welcome(Welcome { is_member, ..door.files.welcome }),
                    if is_member { &files } else { &[] },
                )?;
            }
            (Stage::Observer | Stage::Administrator, _) => {
                let why = match door.secret {
                    Some(_) => "without its job's secret, a private store gives statistics only",
                    None => {
                        "a user who is not among a tenant's uids can only inspect it, delete and trim"
                    }
                };
                return Err(self.refuse(Refusal::AccessDenied(why.into())));
            }
            _ => return Err(self.refuse(Refusal::Protocol("finish the handshake first".into()))),
        }
        Ok(None)
    }

    /// Hands `reply` back if the kernel has no memory for it just now. After a hang-up, the client
    /// would repeat a request that has taken effect.
    pub(super) fn answer(&mut self, mut reply: Reply) -> Result<Option<Reply>, Closed> {
        // A dashboard shows an administrator's inventory to whoever can reach its port.
        if let (Stage::Observer | Stage::Administrator, Reply::Inventory(page)) =
            (self.stage, &mut reply)
        {
            page.objects.iter_mut().for_each(|object| object.name = None);
        }
        let sent =
            socket::send(self.socket.as_fd(), &encode(&reply).map_err(|_| Closed(None))?, &[]);
        match sent.map_err(|error| Errno::from_io_error(&error)) {
            Ok(()) => self.awaits_reply = false,
            Err(Some(Errno::NOMEM | Errno::NOBUFS)) => return Ok(Some(reply)),
            Err(_) => return Err(Closed(None)),
        }
        Ok(None)
    }

    fn refuse(&self, refusal: Refusal) -> Closed {
        let _ = self.send(&Reply::Refused(refusal.clone()), &[]);
        Closed(Some(refusal))
    }

    fn send(&self, reply: &Reply, fds: &[BorrowedFd<'_>]) -> Result<(), Closed> {
        socket::send(self.socket.as_fd(), &encode(reply).map_err(|_| Closed(None))?, fds)
            .map_err(|_| Closed(None))
    }
}
