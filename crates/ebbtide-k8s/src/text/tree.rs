//! A document as it is written: each node with its place in the text, and aliases as aliases.

use std::ops::Range;
use std::rc::Rc;

use serde_json::Value;

use crate::Step;

pub(super) struct Document {
    /// The text that, parsed alone, gives this document.
    pub extent: Range<usize>,
    pub root: Rc<Node>,
    /// The mappings that have a merge key.
    pub merging: Vec<Rc<Node>>,
}

pub(super) struct Node {
    pub start: usize,
    /// Past its last character, leaving out the blanks and comments that follow.
    pub end: usize,
    pub shape: Shape,
}

pub(super) enum Shape {
    Null,
    /// Numbers and booleans too.
    Text {
        text: String,
        is_block: bool,
    },
    List {
        items: Vec<Rc<Node>>,
        is_flow: bool,
    },
    Mapping(Mapping),
    Alias(Rc<Node>),
}

pub(super) struct Mapping {
    /// Sorted by key. Repeats of a key keep their order.
    pub entries: Vec<Entry>,
    /// The `<<` entries, in order.
    pub merges: Vec<Entry>,
    pub is_flow: bool,
}

pub(super) struct Entry {
    pub key: String,
    pub key_span: Range<usize>,
    pub value: Rc<Node>,
}

impl Mapping {
    /// The entries written here under `key`. The last one counts.
    pub fn own(&self, key: &str) -> &[Entry] {
        let from = &self.entries[self.entries.partition_point(|entry| *entry.key < *key)..];
        &from[..from.partition_point(|entry| entry.key == key)]
    }

    pub fn in_written_order(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.entries.iter().chain(&self.merges).collect();
        entries.sort_by_key(|entry| entry.key_span.start);
        entries
    }

    /// What is merged in, the strongest first. These are mostly aliases.
    pub fn bases(&self) -> impl DoubleEndedIterator<Item = &Node> {
        let bases =
            self.merges.iter().rev().flat_map(|merge| match &merge.value.resolved().shape {
                Shape::List { items, .. } => &items[..],
                _ => std::slice::from_ref(&merge.value),
            });
        bases.map(|base| &**base)
    }
}

/// The result of looking up a key.
pub(super) struct Lookup<'a> {
    /// Where the entry is written.
    pub holder: &'a Node,
    pub entry: &'a Entry,
    pub is_repeated: bool,
    /// The base that brought it in, if it is not the mapping's own.
    pub base: Option<&'a Node>,
}

/// The way down a path, as far as it exists.
pub(super) struct Trail<'a> {
    /// From the root on, with aliases resolved.
    pub nodes: Vec<&'a Node>,
    pub last: &'a Node,
    /// Where to point a reader.
    pub at: usize,
    /// The last alias or merge that was crossed.
    pub alias: Option<&'a Node>,
    pub repeated: Option<&'a Entry>,
}

impl Node {
    pub fn resolved(&self) -> &Self {
        match &self.shape {
            Shape::Alias(target) => target,
            _ => self,
        }
    }

    pub fn mapping(&self) -> Option<&Mapping> {
        match &self.resolved().shape {
            Shape::Mapping(mapping) => Some(mapping),
            _ => None,
        }
    }

    pub fn find(&self, key: &str) -> Option<Lookup<'_>> {
        let mapping = self.mapping()?;
        let own = mapping.own(key);
        match own.last() {
            Some(entry) => Some(Lookup {
                holder: self.resolved(),
                entry,
                is_repeated: own.len() > 1,
                base: None,
            }),
            None => mapping
                .bases()
                .find_map(|base| Some(Lookup { base: Some(base), ..base.find(key)? })),
        }
    }

    pub fn follow<'a>(&'a self, path: &[Step]) -> Trail<'a> {
        let mut trail =
            Trail { nodes: vec![self], last: self, at: self.start, alias: None, repeated: None };
        for step in path {
            let next = match (step, &trail.last.shape) {
                (Step::Index(index), Shape::List { items, .. }) if *index < items.len() => {
                    trail.at = items[*index].start;
                    &items[*index]
                }
                (Step::Key(key), _) => {
                    let Some(found) = trail.last.find(key) else {
                        // If it is ever there, that is through a merge.
                        let base = trail.last.mapping().and_then(|mapping| mapping.bases().next());
                        trail.alias = base.or(trail.alias);
                        break;
                    };
                    trail.at = found.entry.key_span.start;
                    trail.alias = found.base.or(trail.alias);
                    trail.repeated = trail.repeated.or(found.is_repeated.then_some(found.entry));
                    &found.entry.value
                }
                _ => break,
            };
            if let Shape::Alias(_) = next.shape {
                trail.alias = Some(next);
            }
            trail.last = next.resolved();
            trail.nodes.push(trail.last);
        }
        trail
    }

    /// The data, with aliases and merges expanded. The parser has bounded its depth and size.
    pub fn data(&self) -> Value {
        match &self.shape {
            Shape::Null => Value::Null,
            Shape::Text { text, .. } => text.as_str().into(),
            Shape::List { items, .. } => items.iter().map(|item| item.data()).collect(),
            Shape::Alias(target) => target.data(),
            Shape::Mapping(mapping) => {
                let mut data = serde_json::Map::with_capacity(mapping.entries.len());
                for base in mapping.bases().rev() {
                    if let Value::Object(inherited) = base.data() {
                        data.extend(inherited);
                    }
                }
                data.extend(mapping.entries.iter().map(|e| (e.key.clone(), e.value.data())));
                data.into()
            }
        }
    }

    /// Whether the last thing in it is a `|` or `>` scalar.
    pub fn ends_in_block_scalar(&self) -> bool {
        match &self.shape {
            Shape::Text { is_block, .. } => *is_block,
            Shape::List { items, is_flow: false } => {
                items.last().is_some_and(|item| item.ends_in_block_scalar())
            }
            Shape::Mapping(mapping) if !mapping.is_flow => {
                mapping.in_written_order().last().is_some_and(|e| e.value.ends_in_block_scalar())
            }
            _ => false,
        }
    }
}
