//! A session's connections. Each thread that waits for the keeper has one of its own.

use super::link::Link;
use crate::protocol::Request;

const MAX_IDLE_LINKS: usize = 4;
/// A keeper short of descriptors closes idle connections, and may close a new one too.
pub(super) const CALL_TRIES: usize = MAX_IDLE_LINKS + 16;

#[derive(Debug, Default)]
pub(super) struct Links {
    idle: Vec<Link>,
    /// One on which the keeper failed to answer in time. It is watched and never read, so a forked
    /// child may share it.
    unanswered: Option<Link>,
    postponed: Vec<Request>,
}

impl Links {
    pub(super) fn take(&mut self) -> Option<Link> {
        self.idle.pop()
    }

    pub(super) fn put_back(&mut self, link: Link) {
        self.unanswered = None;
        if self.idle.len() < MAX_IDLE_LINKS {
            self.idle.push(link);
        }
    }

    pub(super) fn note_unanswered(&mut self, link: Link) {
        self.unanswered = Some(link);
    }

    /// Whether the keeper has been silent ever since a call gave up on it.
    pub(super) fn is_keeper_silent(&mut self) -> bool {
        self.unanswered.take_if(|link| link.has_news());
        self.unanswered.is_some()
    }

    pub(super) fn postpone(&mut self, request: Request) {
        self.postponed.push(request);
    }

    pub(super) fn take_postponed(&mut self) -> Option<Request> {
        self.postponed.pop()
    }

    /// In a forked child, whose requests would mix with its parent's.
    pub(super) fn close_idle(&mut self) {
        self.idle.clear();
        self.postponed.clear();
    }
}
