//! Putting a value's parts into the store, and tickets in their place.

use std::sync::Arc;
use std::time::Duration;

use ebbtide::internal::{Contents, Deadline, RawDraft, Scope, Session, Stay, Ticket};
use pyo3::prelude::*;

use super::envelope::{Envelope, Place, TicketBytes};
use crate::errors::{OrRaise, is_ours};
use crate::memory::allocator;
use crate::memory::buffer::Buffer;
use crate::memory::source::Source;
use crate::refs::{self, Ref};
use crate::waiting::{Countdown, blocking};
use crate::{parts, sessions, values};

/// From this size a part is an object of its own.
pub(super) const LARGE_BYTES: usize = 64 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Route {
    /// What the store cannot take is enclosed. What it takes stays in memory, so that it can be
    /// received whatever becomes of the keeper.
    Pipe,
    /// The message is in the store itself, so small parts are enclosed, and a failure is an error.
    Queue,
}

pub(super) enum Part<'a, 'py> {
    Bytes { source: Source<'a, 'py>, reserved: Option<&'a Buffer> },
    Ref(&'a Ref),
}

impl<'a, 'py> Part<'a, 'py> {
    pub(super) fn of(value: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        if let Ok(object) = value.cast_exact::<Ref>() {
            return Ok(Self::Ref(object.get()));
        }
        let reserved = value.cast_exact::<Buffer>().ok().map(Bound::get);
        Ok(Self::Bytes { source: Source::of(value)?, reserved })
    }
}

/// A message that is being put together. Dropping it unsent frees all that it holds.
pub(super) struct Outgoing<'a> {
    scope: Option<&'a Scope>,
    route: Route,
    countdown: Countdown,
    pub envelope: Envelope,
    /// Each with its session's lineage, since a child that is forked meanwhile leaves them alone.
    tickets: Vec<(Arc<Session>, u32, Ticket)>,
}

impl<'a> Outgoing<'a> {
    pub(super) fn new(scope: Option<&'a Scope>, route: Route, countdown: Countdown) -> Self {
        Self { scope, route, countdown, envelope: Envelope::default(), tickets: Vec::new() }
    }

    /// Finds each part a place, and returns those that are to be enclosed.
    pub(super) fn place<'p, 's, 'py>(
        &mut self,
        py: Python<'_>,
        parts: &'p [Part<'s, 'py>],
        bundle_from_bytes: usize,
    ) -> PyResult<Vec<&'p Source<'s, 'py>>> {
        let small = parts.iter().filter_map(|part| match part {
            Part::Bytes { source, .. } if source.len() < LARGE_BYTES => Some(source),
            _ => None,
        });
        // Without the pickle, which is the first part.
        let small: Vec<_> = small.skip(usize::from(is_small(parts.first()))).collect();
        let small_bytes: usize = small.iter().map(|source| source.len()).sum();
        if small_bytes >= bundle_from_bytes {
            self.envelope.bundle = self.try_store(py, |this, session| {
                let draft = parts::write_object(py, session, &small, this.wait())?;
                this.seal(draft)
            })?;
        }
        let mut enclosed = Vec::new();
        for (number, part) in parts.iter().enumerate() {
            let place = match part {
                Part::Ref(object) => self.place_ref(py, object.held()?)?,
                Part::Bytes { source, reserved } => {
                    let place = match source.len() {
                        LARGE_BYTES.. => self.place_alone(py, source, *reserved)?,
                        _ => self.envelope.bundle.filter(|_| number > 0).map(|_| Place::Bundled),
                    };
                    enclosed.extend(place.is_none().then_some(source));
                    place.unwrap_or(Place::Enclosed)
                }
            };
            self.envelope.places.push(place);
        }
        Ok(enclosed)
    }

    pub(super) fn uses_store(&self) -> bool {
        !self.tickets.is_empty()
    }

    pub(super) fn mark_sent(mut self) {
        self.tickets.clear();
    }

    fn wait(&self) -> Option<Duration> {
        self.countdown.left()
    }

    fn place_alone(
        &mut self,
        py: Python<'_>,
        source: &Source<'_, '_>,
        reserved: Option<&Buffer>,
    ) -> PyResult<Option<Place>> {
        if let Some(scope) = self.scope
            && let Some(object) = reserved
                .and_then(|buffer| buffer.seal_in_place(scope.0.session()))
                .or_else(|| allocator::send(scope.0.session(), source, Contents::InUse))
            && let Ok(ticket) = self.issue(&object)
        {
            return Ok(Some(Place::Alone(ticket)));
        }
        let ticket = self.try_store(py, |this, session| {
            this.seal(values::write_plain(py, session, Contents::Bytes, source, this.wait())?)
        });
        Ok(ticket?.map(Place::Alone))
    }

    fn place_ref(&mut self, py: Python<'_>, object: &ebbtide::Ref) -> PyResult<Place> {
        let scope = self.scope;
        let issued =
            blocking(py, self.wait(), |until| refs::issue(object, scope, Stay::Anywhere, until));
        let ticket = match issued {
            Ok(ticket) => self.note(object.session(), ticket),
            // The rest of the message still arrives.
            Err(error) if self.route == Route::Pipe && is_ours(py, &error) => {
                Ticket::without_hold(object).to_bytes()
            }
            Err(error) => return Err(error),
        };
        Ok(Place::Ref { locator: sessions::introduce(object.session()), ticket })
    }

    /// `None` if the part has to be enclosed.
    fn try_store(
        &mut self,
        py: Python<'_>,
        store: impl FnOnce(&mut Self, &'a Arc<Session>) -> PyResult<TicketBytes>,
    ) -> PyResult<Option<TicketBytes>> {
        let Some(scope) = self.scope.filter(|_| self.envelope.fallback.is_none()) else {
            return Ok(None);
        };
        match store(self, scope.0.session()) {
            Err(error) if self.route == Route::Pipe && is_ours(py, &error) => {
                self.envelope.fallback = Some(error.value(py).to_string());
                Ok(None)
            }
            ticket => ticket.map(Some),
        }
    }

    /// The draft's view lasts until the ticket stands.
    fn seal(&mut self, mut draft: RawDraft) -> PyResult<TicketBytes> {
        draft.seal().and_then(|object| self.issue(&object)).or_raise()
    }

    /// A new object's slot has room for the ticket, so this never asks the keeper.
    fn issue(&mut self, object: &ebbtide::Ref) -> ebbtide::Result<TicketBytes> {
        let stay = if self.route == Route::Pipe { Stay::InMemory } else { Stay::Anywhere };
        let ticket = refs::issue(object, self.scope, stay, Deadline::never())?;
        Ok(self.note(object.session(), ticket))
    }

    fn note(&mut self, session: &Arc<Session>, ticket: Ticket) -> TicketBytes {
        self.tickets.push((session.clone(), session.lineage(), ticket));
        ticket.to_bytes()
    }
}

fn is_small(part: Option<&Part<'_, '_>>) -> bool {
    matches!(part, Some(Part::Bytes { source, .. }) if source.len() < LARGE_BYTES)
}

impl Drop for Outgoing<'_> {
    fn drop(&mut self) {
        for (session, lineage, ticket) in &self.tickets {
            if session.lineage() == *lineage {
                let _else_ends_with_its_scope = ticket.redeem(session);
            }
        }
    }
}
