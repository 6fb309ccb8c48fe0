//! Member records. A process claims one for itself, so that `fork` never waits for the keeper.
//!
//! A record is a state word (an incarnation count, odd while in use), the slot that the member
//! last reached for, its pid, and a label for error messages.

use super::{
    MAX_MEMBERS, MEMBER_REACH_WORD, MEMBERS_START, MemberId, RECORD_WORDS, Shared, Slot, Table,
    Word,
};
use crate::units::{low_half, to_usize};

const STATE: usize = 0;
const REACHING_FOR: usize = 1;
const PID: usize = 2;
const LABEL: usize = 3;

impl<'a> Table<'a> {
    #[inline]
    fn member(self, member: MemberId) -> &'a [Word] {
        &self.words[MEMBERS_START + usize::from(member.0) * RECORD_WORDS..][..RECORD_WORDS]
    }

    pub(super) fn member_reach(self) -> usize {
        to_usize(self.words[MEMBER_REACH_WORD].get()).min(MAX_MEMBERS)
    }

    /// Changes whenever the record is claimed or freed. `None` while it is free.
    pub(crate) fn incarnation(self, member: MemberId) -> Option<u64> {
        Some(self.member(member)[STATE].get()).filter(|count| count % 2 == 1)
    }

    pub(crate) fn members(self) -> impl Iterator<Item = MemberId> {
        let used = (1..=u16::MAX).take(self.member_reach().saturating_sub(1)).map(MemberId);
        used.filter(move |member| self.incarnation(*member).is_some())
    }

    pub(crate) fn free_members(self) -> impl Iterator<Item = MemberId> {
        let all = (1..=u16::MAX).take(MAX_MEMBERS - 1).map(MemberId);
        all.filter(move |member| self.incarnation(*member).is_none())
    }

    /// Comes before enrolling. A search for a free record goes on to read the next one.
    pub(crate) fn back_next_record(self, member: MemberId, back: impl Fn(&Word) -> bool) -> bool {
        MemberId::new(member.0 + 1).is_none_or(|next| back(&self.member(next)[STATE]))
    }

    /// The caller already has the member's presence lock, or the keeper would find it dead.
    pub(crate) fn enrol(self, member: MemberId) -> bool {
        let (reach, needed) = (&self.words[MEMBER_REACH_WORD], u64::from(member.0) + 1);
        while let seen = reach.get()
            && seen < needed
        {
            reach.swap_if(seen, needed);
        }
        self.member(member)[STATE].set_bits(1) & 1 == 0
    }

    pub(crate) fn describe(self, member: MemberId, pid: u32, label: &str) {
        let record = self.member(member);
        record[PID].write(pid.into());
        let mut bytes = label.bytes().chain(std::iter::repeat(0));
        for word in &record[LABEL..] {
            word.write(u64::from_le_bytes(std::array::from_fn(|_| bytes.next().unwrap_or(0))));
        }
    }

    pub(crate) fn pid(self, member: MemberId) -> u32 {
        low_half(self.member(member)[PID].get())
    }

    /// The member's pid and label, with nothing in it that a terminal would act on.
    pub(crate) fn description(self, member: MemberId) -> (u32, String) {
        let record = self.member(member);
        let bytes = record[LABEL..].iter().flat_map(|word| word.get().to_le_bytes());
        let bytes: Vec<u8> = bytes.take_while(|byte| *byte != 0).collect();
        (self.pid(member), String::from_utf8_lossy(&bytes).replace(char::is_control, " "))
    }

    /// A member that dies between publishing a hold and failing to confirm it leaves a bit where
    /// the keeper would not look: on a vacant slot, or in a bank that the slot no longer lists.
    #[inline]
    pub(super) fn note_reaching_for(self, member: MemberId, slot: u32) {
        self.member(member)[REACHING_FOR].write(u64::from(slot) + 1);
    }

    fn last_reached(self, member: MemberId) -> Option<Slot<'a>> {
        self.slot(self.member(member)[REACHING_FOR].get().checked_sub(1)?.try_into().ok()?)
    }

    /// Comes before [`Self::dismiss`], which looks at a slot that may have been punched.
    pub(crate) fn back_last_reached(self, member: MemberId, back: impl Fn(&Word) -> bool) -> bool {
        self.last_reached(member).is_none_or(|slot| back(slot.bank_word(member.bank())))
    }

    /// For the keeper, once it has discarded a dead member's holds on every granted slot.
    pub(crate) fn dismiss(self, member: MemberId) {
        let record = self.member(member);
        if let Some(slot) = self.last_reached(member) {
            slot.discard_unlisted_holds(member);
        }
        record[REACHING_FOR].write(0);
        record[STATE].increment();
    }
}
