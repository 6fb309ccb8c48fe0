//! What a keeper logs while it serves. Clients can cause most of it at will, so each kind of line
//! comes at most once a second.

use std::fmt::Arguments;

use crate::keeper::core::{Millis, Punch, Transfer};
use crate::protocol::{DiskFault, Refusal, Reply};
use crate::{Error, Full};

const PAUSE_MS: Millis = 1_000;

#[derive(Clone, Copy)]
enum Kind {
    Refusal,
    Full,
    Disk,
    Punch,
}

pub(super) struct Journal {
    /// `the store`, or `tenant NAME`.
    pub subject: String,
    /// For each kind, when its next line may come, and how many have been left out.
    pauses: [(Millis, u64); 4],
}

impl Journal {
    pub(super) fn new(subject: String) -> Self {
        Self { subject, pauses: Default::default() }
    }

    pub(super) fn replied(&mut self, now: Millis, reply: &Reply) {
        match reply {
            Reply::Short(shortage) => self.warn(
                now,
                Kind::Full,
                format_args!("is full: {}", Full::from(*shortage).cause()),
            ),
            Reply::Refused(refusal) => self.refused(now, refusal),
            _ => {}
        }
    }

    pub(super) fn refused(&mut self, now: Millis, refusal: &Refusal) {
        let kind = match refusal {
            Refusal::Full(_) => Kind::Full,
            Refusal::Protocol(_) | Refusal::AccessDenied(_) => Kind::Refusal,
            Refusal::ObjectGone | Refusal::Unreadable(_) | Refusal::NotStarted(_) => return,
        };
        self.warn(now, kind, format_args!("refused a client: {}", Error::from(refusal.clone())));
    }

    pub(super) fn transfer_failed(&mut self, now: Millis, transfer: &Transfer, fault: DiskFault) {
        let action = match transfer {
            Transfer::Write { .. } => "write",
            Transfer::Read { .. } | Transfer::Peek { .. } => "read",
            Transfer::Punch(_) => "free space in",
        };
        self.warn(now, Kind::Disk, format_args!("cannot {action} its spill file: {fault}"));
    }

    pub(super) fn punched(&mut self, now: Millis, punch: &Punch) {
        if punch.has_failed {
            self.warn(
                now,
                Kind::Punch,
                format_args!("failed to return memory, and will try again"),
            );
        }
    }

    fn warn(&mut self, now: Millis, kind: Kind, news: Arguments<'_>) {
        let (until, left_out) = &mut self.pauses[kind as usize];
        if now < *until {
            *left_out += 1;
            return;
        }
        *until = now + PAUSE_MS;
        match std::mem::take(left_out) {
            0 => tracing::warn!("{} {news}", self.subject),
            count => {
                tracing::warn!("{} {news} (and {count} more since the last line)", self.subject)
            }
        }
    }
}
