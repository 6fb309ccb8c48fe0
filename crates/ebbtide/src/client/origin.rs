//! Telling the keeper where an object was made.

use super::RawDraft;
use crate::Result;
use crate::deadline::Deadline;
use crate::protocol::{Inventory, Request};

impl RawDraft {
    /// Costs a round trip. A long `origin` loses its start, since the end says the most.
    pub fn set_origin(&self, origin: &str, deadline: Deadline<'_>) -> Result<()> {
        let mut starts = origin.len().saturating_sub(Inventory::MAX_ORIGIN_BYTES)..=origin.len();
        let origin = starts.find_map(|start| origin.get(start..)).unwrap_or_default().into();
        let request = Request::SetOrigin { object: self.id(), origin };
        self.session().call_for_done(&request, deadline).map(drop)
    }
}
