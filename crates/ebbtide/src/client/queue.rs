//! A queue between processes, which makes a system call only to sleep or to wake a sleeper.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;

use super::draft::{RawDraft, Writer, put_small};
use super::reference::Ref;
use super::scope::Scope;
use super::session::{Held, Room, Session, Side, is_passing};
use super::store::Store;
use super::ticket::Ticket;
use super::view::{Object, View};
use crate::deadline::Deadline;
use crate::format::{Contents, Layout, PAGED_FROM_BYTES};
use crate::sys::{WordArray, futex};
use crate::table::{Damaged, ObjectId, QUEUE_WORDS, Shared, SharedQueue, Stay, Word};
use crate::{Error, Result};

/// Looks before sleeping, in all about as long as a sleep and a wake would take.
const SPINS: u32 = 400;
const LINK_BYTES: u64 = PAGED_FROM_BYTES / 2;
/// The low bit of a word that others sleep on.
const SLEEPERS: u64 = 1;

/// First in, first out, for any number of senders and receivers in forked processes.
///
/// Messages outlive their senders, and are freed when the last handle to the queue has gone.
#[derive(Clone, Debug)]
pub struct Queue {
    scope: Scope,
    /// The object that has the shared words, and a view that keeps them in place.
    object: Ref,
    _view: Held,
    words: WordArray<QUEUE_WORDS>,
    max_len: Option<u64>,
}

/// A sealed object on its way into a queue. Dropped unsent, it is freed.
#[derive(Debug)]
pub struct Message {
    link: Ref,
    /// Those to cancel if it is never sent.
    tickets: SmallVec<[Ticket; 2]>,
    /// A copy in a forked child leaves them to the parent.
    lineage: u32,
}

/// The first message, held so that it can be taken.
enum Head {
    Link(Object),
    /// A link that has been on disk.
    Fetched,
    /// With no `message`, that has been on disk.
    Forwarded {
        ticket: Ticket,
        message: Option<Object>,
    },
}

impl From<Damaged> for Error {
    fn from(_: Damaged) -> Self {
        Self::Protocol("the queue's shared state is damaged".into())
    }
}

impl Queue {
    /// A queue for at most `max_len` waiting messages, or for as many as the store can hold.
    pub fn new(store: &Store, max_len: Option<u64>) -> Result<Self> {
        Self::create(store.session(), max_len, store.deadline())
    }

    /// Returns `false` if the queue is still full after `timeout`.
    pub fn put(&self, bytes: &[u8], timeout: Duration) -> Result<bool> {
        // The usual case reads no clock.
        if (bytes.len() as u64) < LINK_BYTES
            && self.has_room()?
            && let Some(link) = put_small(self.session(), Contents::Bytes, bytes)
        {
            let mut message = Message::new(self.session(), link);
            self.address(&mut message, Deadline::never())?;
            return Ok(self.try_send(&mut message)?
                || self.send(&mut message, Deadline::after(timeout))?);
        }
        let deadline = Deadline::after(timeout);
        if !self.wait_for_room(deadline)? {
            return Ok(false);
        }
        let layout = Layout::new(Contents::Bytes, bytes.len()).copied_from(bytes.as_ptr());
        let mut draft = RawDraft::reserve(self.session(), &layout, Writer::Call, deadline)?;
        crate::sys::copy_into_object(draft.data_mut(), bytes, bytes.len());
        self.send(&mut self.prepare(draft, deadline)?, deadline)
    }

    /// Returns `None` if the queue is still empty after `timeout`.
    pub fn get(&self, timeout: Duration) -> Result<Option<View>> {
        let message = match self.try_receive()? {
            None => self.receive(Deadline::after(timeout))?,
            ready => ready,
        };
        message.map(View::new).transpose()
    }

    /// How many messages are waiting.
    pub fn len(&self) -> Result<u64> {
        Ok(self.shared().len()?)
    }

    /// Whether no message is waiting.
    pub fn is_empty(&self) -> Result<bool> {
        Ok(self.shared().is_empty()?)
    }
}

#[doc(hidden)]
impl Queue {
    pub fn create(
        session: &Arc<Session>,
        max_len: Option<u64>,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        let plumbing = |bytes| {
            let layout = Layout::new(Contents::Bytes, bytes);
            RawDraft::reserve(session, &layout, Writer::Call, deadline)?.into_ref()
        };
        let queue =
            Self::assemble(Scope::open(session, deadline)?, plumbing(QUEUE_WORDS * 8)?, max_len)?;
        let first = plumbing(0)?;
        queue.scope.issue(&first, Stay::Anywhere, deadline)?;
        queue.shared().initialise(first.id())?;
        session.slot(first.id())?.set_len(0);
        session.slot(queue.object.id())?.set_len(0);
        Ok(queue)
    }

    /// Puts together what [`Self::parts`] gave.
    pub fn assemble(scope: Scope, object: Ref, max_len: Option<u64>) -> Result<Self> {
        let session = scope.0.session();
        object.check_is_in(session)?;
        let view = Held::view(session, object.id(), Side::Writable)?;
        let data = Layout::new(Contents::Bytes, QUEUE_WORDS * 8).data;
        let start = view.extent()?.start;
        let range = start + data.start as u64..start + data.end as u64;
        if range.end > session.welcome.arena_bytes {
            return Err(Damaged.into());
        }
        let words = WordArray::new(session.map(Side::Writable, &range)?, range.start);
        Ok(Self { words: words.ok_or(Damaged)?, scope, object, _view: view, max_len })
    }

    pub fn parts(&self) -> (&Scope, &Ref, Option<u64>) {
        (&self.scope, &self.object, self.max_len)
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        self.object.session()
    }

    #[inline]
    fn shared(&self) -> SharedQueue<'_> {
        SharedQueue::new(self.session().table(), self.words.get())
    }

    #[inline]
    pub fn has_room(&self) -> Result<bool> {
        self.max_len.map_or(Ok(true), |max_len| Ok(self.len()? < max_len))
    }

    /// Senders wait before they copy, so that a full queue bounds memory too.
    pub fn wait_for_room(&self, deadline: Deadline<'_>) -> Result<bool> {
        let room =
            self.wait(self.shared().departures(), deadline, || Ok(self.has_room()?.then_some(())));
        Ok(room?.is_some())
    }

    /// Whether a message is small enough to be a link of the list itself. The last link taken
    /// stays as the list's head, so a large message travels by a ticket inside a small one.
    #[inline]
    pub fn is_link(draft: &RawDraft) -> bool {
        (draft.data_ptr().len() as u64) < LINK_BYTES
    }

    /// Never blocks if the draft [`Self::is_link`].
    #[inline]
    pub fn prepare(&self, draft: RawDraft, deadline: Deadline<'_>) -> Result<Message> {
        let (session, is_link) = (self.session(), Self::is_link(&draft));
        let mut message = Message::new(session, draft.into_ref()?);
        if !is_link {
            let layout = Layout::new(Contents::Forward, Ticket::BYTES);
            let mut forward = RawDraft::reserve(session, &layout, Writer::Call, deadline)?;
            let ticket = self.address(&mut message, deadline)?;
            forward.data_mut().copy_from_slice(&ticket.to_bytes());
            message.link = confined(session, forward.into_ref()?).0;
        }
        self.address(&mut message, deadline)?;
        Ok(message)
    }

    /// Has the queue's scope keep the message's link.
    #[inline]
    fn address(&self, message: &mut Message, deadline: Deadline<'_>) -> Result<Ticket> {
        let ticket = self.scope.issue(&message.link, Stay::Anywhere, deadline)?;
        message.tickets.push(ticket);
        Ok(ticket)
    }

    #[inline]
    pub fn try_send(&self, message: &mut Message) -> Result<bool> {
        let is_sent = self.shared().push(message.link.id(), self.max_len)?;
        if is_sent {
            message.tickets.clear();
            wake(self.shared().arrivals());
        }
        Ok(is_sent)
    }

    pub fn send(&self, message: &mut Message, deadline: Deadline<'_>) -> Result<bool> {
        let sent = self.wait(self.shared().departures(), deadline, || {
            Ok(self.try_send(message)?.then_some(()))
        });
        Ok(sent?.is_some())
    }

    /// The caller is the message's only receiver. What is in memory can be received even after
    /// the keeper has died. Never blocks, so it leaves a spilled message to [`Self::receive`].
    #[inline]
    pub fn try_receive(&self) -> Result<Option<Object>> {
        self.pop(None, &Cell::new(None))
    }

    pub fn receive(&self, deadline: Deadline<'_>) -> Result<Option<Object>> {
        self.wait(self.shared().arrivals(), deadline, || {
            let (mut fetched, spilled) = (None, Cell::new(None));
            loop {
                // Given away, or a message that another receiver won would stay in view here.
                let message = self.pop(fetched, &spilled)?;
                let Some(held) = spilled.take() else { return Ok(message) };
                // While it is still in the queue, so that a failure loses nothing.
                fetched =
                    match (held.id, Object::fetch(held, Side::Writable, Room::OrCopy, deadline)) {
                        (_, Err(error)) if is_passing(&error) => return Err(error),
                        outcome => Some(outcome),
                    };
            }
        })
    }

    /// Takes the first message if it is in memory or has been `fetched`. Otherwise it stays, and
    /// a view of it is left in `spilled`.
    #[inline]
    fn pop(
        &self,
        fetched: Option<(ObjectId, Result<Object>)>,
        spilled: &Cell<Option<Held>>,
    ) -> Result<Option<Object>> {
        let (session, is_absent) = (self.session(), Cell::new(false));
        let unmapped = Cell::new(None);
        let fetched_id = fetched.as_ref().map(|(id, _)| *id);
        let view = |id| {
            let held = Held::view(session, id, Side::Writable).ok()?;
            if held.is_spilled() && fetched_id != Some(id) {
                is_absent.set(true);
                spilled.set(Some(held));
                return None;
            }
            Some(held)
        };
        let take = |id| {
            let link = view(id)?;
            // A link that forwards is too small to be spilled.
            if fetched_id == Some(id) {
                return Some((id, Head::Fetched));
            }
            // Mapped before it leaves the queue, so that a failure loses nothing.
            let map = |held| {
                Object::in_arena(held, Side::Writable).map_err(|e| unmapped.set(Some(e))).ok()
            };
            let link = map(link)?;
            let Ok(Layout { contents: Contents::Forward, data }) = link.layout() else {
                return Some((id, Head::Link(link)));
            };
            let ticket = Ticket::from_bytes(link.unchanging(data)).ok()?;
            let held = view(ticket.object())?;
            let message = if fetched_id == Some(held.id) { None } else { Some(map(held)?) };
            Some((id, Head::Forwarded { ticket, message }))
        };
        let (id, head) = match self.shared().pop(take) {
            Ok(Some(popped)) => popped,
            Ok(None) => {
                spilled.set(None);
                return Ok(None);
            }
            Err(Damaged) if is_absent.get() => return Ok(None),
            Err(damaged) => {
                session.lock().member_id()?;
                return Err(unmapped.take().unwrap_or_else(|| damaged.into()));
            }
        };
        spilled.set(None);
        session.slot(id)?.set_len(0);
        wake(self.shared().departures());
        let fetched = || fetched.ok_or(Damaged)?.1;
        match head {
            Head::Link(link) => Ok(link),
            Head::Forwarded { ticket, message } => {
                ticket.use_up(session, Deadline::now()).and(message.map_or_else(fetched, Ok))
            }
            Head::Fetched => fetched(),
        }
        .map(Some)
    }

    /// Sleeps in slices, so a waker that dies halfway costs at most one slice.
    fn wait<T>(
        &self,
        signal: &Word,
        deadline: Deadline<'_>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        for spin in 0..SPINS {
            if let Some(done) = attempt()? {
                return Ok(Some(done));
            }
            if spin == 0 && deadline.is_over() {
                break;
            }
            std::hint::spin_loop();
        }
        loop {
            self.session().check_keeper()?;
            if deadline.is_over() {
                return Ok(None);
            }
            let expected = signal.set_bits(SLEEPERS) | SLEEPERS;
            if let Some(done) = attempt()? {
                return Ok(Some(done));
            }
            futex::wait(signal, expected, deadline.slice());
            deadline.check()?;
            if let Some(done) = attempt()? {
                return Ok(Some(done));
            }
        }
    }
}

#[inline]
fn wake(signal: &Word) {
    let seen = signal.get();
    // Adding one clears the bit and changes the word. Whoever loses the swap has been overtaken.
    if seen & SLEEPERS != 0 && signal.swap_if(seen, seen.wrapping_add(1)) {
        futex::wake_all(signal);
    }
}

/// Kept from forked children, and with this process's lineage.
#[inline]
fn confined(session: &Session, mut link: Ref) -> (Ref, u32) {
    let mut parts = session.lock();
    link.0.confine(&mut parts);
    (link, parts.lineage)
}

impl Message {
    #[inline]
    fn new(session: &Session, link: Ref) -> Self {
        let (link, lineage) = confined(session, link);
        Self { link, tickets: SmallVec::new(), lineage }
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        if self.tickets.is_empty() || self.lineage != self.link.session().lock().lineage {
            return;
        }
        for ticket in self.tickets.drain(..) {
            let _ = ticket.redeem(self.link.session());
        }
    }
}
