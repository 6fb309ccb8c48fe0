//! Which record in the table is a member's.

use super::MAX_MEMBERS;

/// Always below `MAX_MEMBERS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct MemberId(pub(super) u16);

impl MemberId {
    /// Holds objects on behalf of names, containers and tickets.
    pub(crate) const KEEPER: Self = Self(0);

    pub(crate) fn new(index: u16) -> Option<Self> {
        (1..MAX_MEMBERS).contains(&index.into()).then_some(Self(index))
    }

    pub(crate) fn index(self) -> u16 {
        self.0
    }
}
