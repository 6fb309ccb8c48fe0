//! Changes to a text.

use std::ops::Range;

/// Replaces `range`, which is empty unless it holds a `null`.
pub(super) struct Splice {
    pub range: Range<usize>,
    pub text: String,
}

impl Splice {
    pub fn insert(at: usize, text: String) -> Self {
        Self { range: at..at, text }
    }
}

/// `text[extent]` with `splices` made. They must be in order, apart, and within it.
pub(super) fn apply(text: &str, extent: Range<usize>, splices: &[Splice]) -> String {
    let added: usize = splices.iter().map(|splice| splice.text.len()).sum();
    let mut result = String::with_capacity(extent.len() + added);
    let mut done = extent.start;
    for splice in splices {
        result.push_str(&text[done..splice.range.start]);
        result.push_str(&splice.text);
        done = splice.range.end;
    }
    result + &text[done..extent.end]
}

pub(super) fn fit(extent: &Range<usize>, splices: &[Splice]) -> bool {
    let bounds = splices.iter().flat_map(|splice| [splice.range.start, splice.range.end]);
    [extent.start].into_iter().chain(bounds).chain([extent.end]).is_sorted()
}
