//! Characters that end a line for Kubernetes, which reads YAML 1.1, and not for our parser.

use std::ops::Range;

use super::source::{Refusal, Source};
use crate::tree::{Document, Node, Shape};

const OLD_BREAKS: [char; 3] = ['\u{85}', '\u{2028}', '\u{2029}'];

/// Outside quotes, such a character could make an edit mean something else to Kubernetes.
pub(super) fn refuse_old_breaks(source: &Source, document: &Document) -> Result<(), Refusal> {
    let text = &source.text[document.extent.clone()];
    if !text.contains(OLD_BREAKS) {
        return Ok(());
    }
    let mut quoted = Vec::new();
    find_quoted(source, &document.root, &mut quoted);
    quoted.sort_by_key(|span| span.start);
    for (offset, letter) in text.char_indices().filter(|(_, letter)| OLD_BREAKS.contains(letter)) {
        let at = document.extent.start + offset;
        let before = &quoted[..quoted.partition_point(|span| span.start <= at)];
        if !before.last().is_some_and(|span| span.contains(&at)) {
            let code = u32::from(letter);
            let problem = format!(
                "Kubernetes takes the unseen character U+{code:04X} for a line break. Remove it"
            );
            return Err(source.refusal(at, problem));
        }
    }
    Ok(())
}

fn find_quoted(source: &Source, node: &Node, found: &mut Vec<Range<usize>>) {
    match &node.shape {
        Shape::Text(_) | Shape::BlockText(_)
            if source.text[node.start..].starts_with(['"', '\'']) =>
        {
            found.push(node.start..node.end);
        }
        Shape::List { items, .. } => items.iter().for_each(|item| find_quoted(source, item, found)),
        Shape::Mapping(mapping) => {
            let entries = mapping.entries.iter().chain(mapping.merges.iter());
            entries.for_each(|entry| find_quoted(source, &entry.value, found));
        }
        _ => {}
    }
}
