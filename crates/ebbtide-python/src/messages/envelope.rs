//! A message is a container. Its first part is this envelope, which says where each of the value's
//! parts is, and the others are those that travel with it.

use ebbtide::internal::Ticket;
use serde::{Deserialize, Serialize};

pub(super) type TicketBytes = [u8; Ticket::BYTES];

#[derive(Serialize, Deserialize)]
pub(super) enum Place {
    /// The next part of the message itself.
    Enclosed,
    /// The next part of the bundle.
    Bundled,
    /// An object of its own, so that it is freed on its own.
    Alone(TicketBytes),
    /// Not bytes but a `Ref`, which may be of another store.
    Ref { locator: Vec<u8>, ticket: TicketBytes },
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Envelope {
    /// Of the store that the tickets are for.
    pub locator: Vec<u8>,
    pub places: Vec<Place>,
    /// One object that is a container of small parts.
    pub bundle: Option<TicketBytes>,
    /// Why parts that belong in the store are enclosed.
    pub fallback: Option<String>,
}

impl Envelope {
    /// The bundle's if there is one, and then those of the parts that are alone.
    pub(super) fn tickets(&self) -> impl Iterator<Item = &TicketBytes> {
        let alone = self.places.iter().filter_map(|place| match place {
            Place::Alone(ticket) => Some(ticket),
            _ => None,
        });
        self.bundle.iter().chain(alone)
    }
}
