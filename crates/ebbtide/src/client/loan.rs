//! Store memory that serves as a program's heap, and can later be sent without a copy.
//!
//! A loan is an object from the start, whose id nobody else knows. So the keeper cuts its slack,
//! and a fork treats it as any owned view.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

use super::writable::{Exposure, Role, WritableCount};
use super::{Object, Ref, Session};
use crate::deadline::Deadline;
use crate::format::{Contents, Layout};
use crate::table::Hold;

/// Room for any header, and far from where in a page the heap's large blocks start.
const DATA_OFFSET: usize = 2048;

#[derive(Debug)]
pub(super) struct Loan {
    /// Before `object`, so that the mapping is put right before the block can be reused.
    _exposure: Exposure,
    object: Object,
    was_sent: bool,
    _count: WritableCount,
}

impl Loan {
    fn len(&self) -> usize {
        self.object.bytes().len() - DATA_OFFSET
    }
}

fn layout(contents: Contents<'_>, len: usize) -> Layout<'_> {
    Layout { contents, data: DATA_OFFSET..DATA_OFFSET.saturating_add(len) }
}

impl Session {
    /// Writable memory, valid until [`Self::take_back`]. `None` if there is none to be had now.
    pub fn lend(self: &Arc<Self>, len: usize) -> Option<*mut u8> {
        let count = WritableCount::take()?;
        let mut draft = self
            .draft(&layout(Contents::Lent, len), false, Deadline::after(Duration::ZERO))
            .ok()?;
        let (data, object) = (draft.data_ptr().cast::<u8>(), self.read(&draft.seal().ok()?).ok()?);
        let exposure = Exposure::new(&object.held, &object.extent, Role::Owned)?;
        let loan = Loan { _exposure: exposure, object, was_sent: false, _count: count };
        self.lock().exposures.loans.insert(data.addr(), loan);
        Some(data)
    }

    /// Whether `data` is in the range that loans come from. Takes no lock.
    #[inline]
    pub fn could_have_lent(&self, data: *const u8) -> bool {
        let start = self.writable.address(&(0..0)).addr();
        (data.addr().wrapping_sub(start) as u64) < self.writable.bytes()
    }

    pub fn lent_len(&self, data: *const u8) -> Option<usize> {
        self.lock().exposures.loans.get(&data.addr()).map(Loan::len)
    }

    /// Ends a loan, and tells whether it was ever sent.
    ///
    /// # Safety
    /// The memory is not used afterwards.
    pub unsafe fn take_back(&self, data: *const u8) -> bool {
        let Some(loan) = self.lock().exposures.loans.remove(&data.addr()) else { return false };
        let Loan { _exposure: exposure, object, was_sent, .. } = loan;
        drop(exposure);
        if was_sent {
            // Remapping has dropped the page tables that the block's next use will want.
            self.writable.prefault(&object.extent);
        }
        was_sent
    }

    /// Freezes a whole loan as an object with `contents`. Its borrower's later writes are private.
    ///
    /// `None` if `bytes` is anything else, or has been through a send or a fork already.
    pub fn send_loan(self: &Arc<Self>, bytes: *const [u8], contents: Contents<'_>) -> Option<Ref> {
        self.check_keeper().ok()?;
        let address = bytes.addr();
        let (id, extent) = {
            let local = self.lock();
            let loan = local.exposures.loans.get(&address).filter(|l| l.len() == bytes.len())?;
            (loan.object.held.id, loan.object.extent.clone())
        };
        // Before the lock, so that a failure drops it after the lock.
        let object = Ref(self.take(id, Hold::Ref).ok()?);
        let mut local = self.lock();
        local.exposures.is_shared(extent.start).then_some(())?;
        let header = self.writable.address(&extent);
        // SAFETY: the header is in the block that `object` holds, before the lent bytes. Nobody
        // reads it until the ref is out, and the lock keeps other senders away.
        layout(contents, bytes.len())
            .write(unsafe { std::slice::from_raw_parts_mut(header, DATA_OFFSET) });
        local.make_one_private(self, extent.start).then_some(())?;
        local.exposures.loans.get_mut(&address)?.was_sent = true;
        drop(local);
        Some(object)
    }
}
