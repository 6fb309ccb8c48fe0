//! The ways that payload can take between processes.

use serde::{Deserialize, Serialize};

const MOST_ROUTES: usize = 16;
const MOST_REASON_CHARS: usize = 500;

/// The way that payload took.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Route {
    /// Through the store.
    Store,
    /// Through the pipe, because that is quicker.
    Small,
    /// Through the pipe, because the store could not take it.
    Fallback(String),
    /// Never offered to the store.
    Bypass(String),
}

/// The start of its first line.
pub fn reason(text: &str) -> String {
    text.lines().next().unwrap_or_default().chars().take(MOST_REASON_CHARS).collect()
}

/// Whether two reasons differ in no more than their figures.
pub fn are_alike(one: &str, other: &str) -> bool {
    fn wording(reason: &str) -> impl Iterator<Item = &str> {
        let words = reason.split(|c: char| !c.is_alphabetic());
        words.filter(|word| !word.is_empty() && !word.ends_with('B'))
    }
    wording(one).eq(wording(other))
}

impl Route {
    fn is_like(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Fallback(one), Self::Fallback(other))
            | (Self::Bypass(one), Self::Bypass(other)) => are_alike(one, other),
            _ => self == other,
        }
    }

    /// Its place among `routes`. Once those are many, all new reasons share one.
    pub fn entry<T>(self, routes: &mut Vec<(Self, T)>, new: impl FnOnce(&Self) -> T) -> &mut T {
        let find = |route: &Self| routes.iter().position(|(known, _)| known.is_like(route));
        let has_reason = matches!(self, Self::Fallback(_) | Self::Bypass(_));
        let is_crowded_out = has_reason && routes.len() >= MOST_ROUTES && find(&self).is_none();
        let route = if is_crowded_out { Self::Bypass("other reasons".into()) } else { self };
        let at = find(&route).unwrap_or_else(|| {
            let value = new(&route);
            routes.push((route, value));
            routes.len() - 1
        });
        &mut routes[at].1
    }
}
