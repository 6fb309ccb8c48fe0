//! The holes in the files that a cgroup has sized. A mapping fills them with no call to refuse, so
//! a further sparse file must fit beside them.

use std::collections::HashMap;

/// Upper bounds, since filling a hole is not reported.
#[derive(Default)]
pub(super) struct Holes {
    bytes_by_token: HashMap<u128, u64>,
    total_bytes: u64,
}

impl Holes {
    pub(super) fn set(&mut self, token: u128, bytes: u64) {
        let before = match bytes {
            0 => self.bytes_by_token.remove(&token),
            _ => self.bytes_by_token.insert(token, bytes),
        };
        self.total_bytes = self.total_bytes - before.unwrap_or(0) + bytes;
    }

    pub(super) fn bytes_apart_from(&self, token: Option<u128>) -> u64 {
        self.total_bytes - token.and_then(|token| self.bytes_by_token.get(&token)).unwrap_or(&0)
    }

    /// Lowers each bound to what `measure` gives, if it knows.
    pub(super) fn tighten(&mut self, measure: impl Fn(u128) -> Option<u64>) {
        self.bytes_by_token.retain(|token, bytes| {
            *bytes = measure(*token).unwrap_or(*bytes).min(*bytes);
            *bytes > 0
        });
        self.total_bytes = self.bytes_by_token.values().sum();
    }

    pub(super) fn is_empty(&self) -> bool {
        self.bytes_by_token.is_empty()
    }
}
