//! The memory of a node, which is all that its tenants' keepers have in common.
//!
//! Reserves are set aside, and never lent. The rest is the *pool*, and what a tenant uses beyond
//! its reserve is *borrowed* from it. Among tenants that wait, the one that would end up having
//! borrowed least goes first, which in time gives each an equal part.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::host::Millis;
use crate::protocol::Limit;

/// A member waits in slices, and its tenant keeps its place in line between two of them.
const WANT_GRACE_MS: Millis = 50;

#[derive(Clone, Copy)]
struct Want {
    /// Beyond what the tenant uses.
    bytes: u64,
    since: Millis,
    until: Millis,
    /// The appeal that the borrowers must have answered before a wait is in vain.
    appeal: u64,
}

struct Account {
    reserve_bytes: u64,
    used_bytes: u64,
    want: Option<Want>,
    /// The last appeal for which this tenant has given up all the warm memory that it owed.
    answered: u64,
    wake: Box<dyn Fn() + Send>,
}

impl Account {
    fn borrowed_bytes(&self) -> u64 {
        self.used_bytes.saturating_sub(self.reserve_bytes)
    }

    /// If it is waiting: what it would have borrowed once served, and since when it waits.
    fn rank(&self, now: Millis) -> Option<(u64, Millis)> {
        let want = self.want.filter(|want| now < want.until)?;
        let target_bytes = self.used_bytes.saturating_add(want.bytes);
        Some((target_bytes.saturating_sub(self.reserve_bytes), want.since))
    }
}

#[derive(Default)]
struct Books {
    pool_bytes: u64,
    accounts: BTreeMap<u64, Account>,
    last_account: u64,
    last_appeal: u64,
}

impl Books {
    fn others(&self, id: u64) -> impl Iterator<Item = &Account> {
        self.accounts.iter().filter(move |(other, _)| **other != id).map(|(_, account)| account)
    }

    /// What the others leave of the pool, once those that wait and rank before `rank` are served.
    fn left_bytes(&self, id: u64, now: Millis, rank: (u64, Millis)) -> u64 {
        let claim = |other: &Account| match other.rank(now) {
            Some(theirs) if theirs < rank => theirs.0,
            _ => other.borrowed_bytes(),
        };
        self.others(id).map(claim).fold(self.pool_bytes, u64::saturating_sub)
    }

    /// The most that an account may use, if it asks to use `target_bytes`.
    fn ceiling_bytes(&self, id: u64, now: Millis, target_bytes: u64) -> u64 {
        let Some(account) = self.accounts.get(&id) else { return 0 };
        let since = account.rank(now).map_or(Millis::MAX, |(_, since)| since);
        let rank = (target_bytes.saturating_sub(account.reserve_bytes), since);
        account.reserve_bytes.saturating_add(self.left_bytes(id, now, rank))
    }
}

/// Its lock is held for a little arithmetic at a time, and never while anything can block.
#[derive(Clone, Default)]
pub(crate) struct Budget(Arc<Mutex<Books>>);

impl Budget {
    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn set_pool(&self, bytes: u64) {
        self.books().pool_bytes = bytes;
    }

    /// `wake` must not block. It has the account's keeper look at what it owes.
    pub(crate) fn open(&self, wake: impl Fn() + Send + 'static) -> Share {
        let mut books = self.books();
        books.last_account += 1;
        let (id, wake) = (books.last_account, Box::new(wake));
        let account = Account { reserve_bytes: 0, used_bytes: 0, want: None, answered: 0, wake };
        books.accounts.insert(id, account);
        Share { budget: self.clone(), id }
    }
}

/// What the other tenants need from this one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Debt {
    /// To be given back, as far as it is warm.
    pub bytes: u64,
    /// The part of that which is beyond its fair share, and must not be used again once free.
    pub unfair_bytes: u64,
    pub appeal: u64,
}

/// One tenant's account, which is closed on drop.
pub(crate) struct Share {
    budget: Budget,
    id: u64,
}

impl Share {
    fn update(&self, change: impl FnOnce(&mut Account)) {
        self.budget.books().accounts.get_mut(&self.id).map(change);
    }

    pub(super) fn set_reserve(&self, bytes: u64) {
        self.update(|account| account.reserve_bytes = bytes);
    }

    /// The limit that the pool sets, and the most that it could ever allow.
    pub(super) fn limit(&self) -> (Limit, u64) {
        let books = self.budget.books();
        let reserve_bytes = books.accounts.get(&self.id).map_or(0, |own| own.reserve_bytes);
        let others_bytes = books.others(self.id).map(Account::borrowed_bytes).sum();
        let limit = Limit::Pool { reserve_bytes, pool_bytes: books.pool_bytes, others_bytes };
        (limit, reserve_bytes.saturating_add(books.pool_bytes))
    }

    /// The most that it could use without taking what another tenant has, or waits for.
    pub(super) fn unwanted_bytes(&self, now: Millis) -> u64 {
        self.budget.books().ceiling_bytes(self.id, now, u64::MAX)
    }

    /// Books a use of `target_bytes` in all, or else returns the most that there is to have.
    pub(super) fn charge(&self, now: Millis, target_bytes: u64) -> Result<(), u64> {
        let mut books = self.budget.books();
        let ceiling_bytes = books.ceiling_bytes(self.id, now, target_bytes);
        match books.accounts.get_mut(&self.id).filter(|_| target_bytes <= ceiling_bytes) {
            Some(account) => account.used_bytes = account.used_bytes.max(target_bytes),
            None => return Err(ceiling_bytes),
        }
        Ok(())
    }

    pub(super) fn report(&self, used_bytes: u64, answered: Option<u64>) {
        self.update(|account| {
            account.used_bytes = used_bytes;
            account.answered = answered.unwrap_or(account.answered);
        });
    }

    /// Keeps this tenant's place in line. A new request also appeals to those who have borrowed.
    pub(super) fn want(&self, now: Millis, bytes: u64, is_new: bool) {
        let mut books = self.budget.books();
        books.last_appeal += u64::from(is_new);
        let appeal = books.last_appeal;
        let Some(account) = books.accounts.get_mut(&self.id) else { return };
        let fresh = Want { bytes, since: now, until: now + WANT_GRACE_MS, appeal };
        let mut want = account.want.filter(|want| now < want.until).unwrap_or(fresh);
        // Of several requests the largest counts, or the small ones would keep it waiting.
        if bytes >= want.bytes {
            (want.bytes, want.until) = (bytes, fresh.until);
        }
        account.want = Some(if is_new { Want { appeal, ..want } } else { want });
        if is_new {
            let borrowers = books.others(self.id).filter(|other| other.borrowed_bytes() > 0);
            borrowers.for_each(|borrower| (borrower.wake)());
        }
    }

    pub(super) fn served(&self, bytes: u64) {
        self.update(|account| _ = account.want.take_if(|want| want.bytes <= bytes));
    }

    /// Whether another tenant may yet give up warm memory for this one.
    pub(super) fn awaits_answer(&self) -> bool {
        let books = self.budget.books();
        books.accounts.get(&self.id).and_then(|own| own.want).is_some_and(|want| {
            let mut borrowers = books.others(self.id).filter(|other| other.borrowed_bytes() > 0);
            borrowers.any(|borrower| borrower.answered < want.appeal)
        })
    }

    pub(super) fn debt(&self, now: Millis) -> Debt {
        let books = self.budget.books();
        let Some(own) = books.accounts.get(&self.id) else { return Debt::default() };
        let left_by_all = books.left_bytes(self.id, now, (u64::MAX, Millis::MAX));
        let ceiling_bytes = books.ceiling_bytes(self.id, now, own.used_bytes);
        // Its own place in line is kept free too, and must not come out of the others' part.
        let claim_bytes = own.rank(now).map_or(own.borrowed_bytes(), |(bytes, _)| bytes);
        Debt {
            bytes: claim_bytes.saturating_sub(left_by_all).min(own.borrowed_bytes()),
            unfair_bytes: own.used_bytes.saturating_sub(ceiling_bytes),
            appeal: books.last_appeal,
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.budget.books().accounts.remove(&self.id);
    }
}
