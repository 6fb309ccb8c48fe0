//! A document as it is written: each node with its place in the text, and aliases as aliases.
//!
//! The rule reads this tree too. It is the only copy of a file's data, and its nodes are small,
//! since a file of a few megabytes can have millions.

use std::collections::BTreeMap;
use std::ops::{Index, Range};
use std::rc::Rc;

use serde::Serialize;
use serde_json::Value;
use smol_str::SmolStr;

/// One step of a path from a document's root.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Step {
    /// Into a mapping.
    Key(SmolStr),
    /// Into a list.
    Index(usize),
}

pub(crate) struct Document {
    /// The text that, parsed alone, gives this document.
    pub extent: Range<usize>,
    pub root: Node,
    /// The mappings that have a merge key.
    pub merging: Vec<Node>,
}

/// A clone shares its contents.
#[derive(Clone)]
pub(crate) struct Node {
    pub start: usize,
    /// Past its last character, leaving out the blanks and comments that follow.
    pub end: usize,
    pub shape: Shape,
}

#[derive(Clone)]
pub(crate) enum Shape {
    Null,
    /// Numbers and booleans too.
    Text(SmolStr),
    /// After `|` or `>`.
    BlockText(Rc<str>),
    List {
        items: Rc<Vec<Node>>,
        is_flow: bool,
    },
    Mapping(Rc<Mapping>),
    Alias(Rc<Node>),
}

pub(crate) struct Mapping {
    /// Sorted by key. Repeats of a key keep their order.
    pub entries: Box<[Entry]>,
    /// The `<<` entries, in order.
    pub merges: Box<[Entry]>,
    pub is_flow: bool,
}

pub(crate) struct Entry {
    pub key: SmolStr,
    pub key_span: Range<usize>,
    pub value: Node,
}

impl Mapping {
    /// The entries written here under `key`. The last one counts.
    pub fn own(&self, key: &str) -> &[Entry] {
        let from = &self.entries[self.entries.partition_point(|entry| *entry.key < *key)..];
        &from[..from.partition_point(|entry| entry.key == key)]
    }

    pub fn in_written_order(&self) -> Vec<&Entry> {
        let mut entries: Vec<_> = self.entries.iter().chain(self.merges.iter()).collect();
        entries.sort_by_key(|entry| entry.key_span.start);
        entries
    }

    /// What is merged in, the strongest first. These are mostly aliases.
    pub fn bases(&self) -> impl DoubleEndedIterator<Item = &Node> {
        self.merges.iter().rev().flat_map(|merge| match merge.value.is_list() {
            true => merge.value.items(),
            false => std::slice::from_ref(&merge.value),
        })
    }
}

/// The result of looking up a key.
pub(crate) struct Lookup<'a> {
    /// Where the entry is written.
    pub holder: &'a Node,
    pub entry: &'a Entry,
    pub is_repeated: bool,
    /// The base that brought it in, if it is not the mapping's own.
    pub base: Option<&'a Node>,
}

/// The way down a path, as far as it exists.
pub(crate) struct Trail<'a> {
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

    pub fn is_null(&self) -> bool {
        matches!(self.resolved().shape, Shape::Null)
    }

    pub fn is_list(&self) -> bool {
        matches!(self.resolved().shape, Shape::List { .. })
    }

    pub fn text(&self) -> Option<&str> {
        match &self.resolved().shape {
            Shape::Text(text) => Some(text),
            Shape::BlockText(text) => Some(text),
            _ => None,
        }
    }

    pub fn is(&self, text: &str) -> bool {
        self.text() == Some(text)
    }

    /// None unless it is a list.
    pub fn items(&self) -> &[Self] {
        match &self.resolved().shape {
            Shape::List { items, .. } => items,
            _ => &[],
        }
    }

    /// The keys that count, in order, with merges expanded. None unless it is a mapping.
    pub fn entries(&self) -> BTreeMap<&str, &Self> {
        let Some(mapping) = self.mapping() else { return BTreeMap::new() };
        let own = mapping.entries.iter().map(|entry| (entry.key.as_str(), &entry.value));
        mapping.bases().rev().flat_map(Self::entries).chain(own).collect()
    }

    /// Whether the last thing in it is a `|` or `>` scalar.
    pub fn ends_in_block_scalar(&self) -> bool {
        match &self.shape {
            Shape::BlockText(_) => true,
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

/// A key that is not there gives a null.
impl Index<&str> for Node {
    type Output = Self;

    fn index(&self, key: &str) -> &Self {
        const NOTHING: &Node = &Node { start: 0, end: 0, shape: Shape::Null };
        self.find(key).map_or(NOTHING, |found| &found.entry.value)
    }
}

/// Data that is written nowhere.
impl From<&Value> for Node {
    fn from(value: &Value) -> Self {
        let shape = match value {
            Value::Null => Shape::Null,
            Value::String(text) => Shape::Text(text.into()),
            Value::Array(items) => Shape::List {
                items: Rc::new(items.iter().map(Self::from).collect()),
                is_flow: true,
            },
            Value::Object(map) => {
                let entry = |(key, value): (&String, &Value)| Entry {
                    key: key.into(),
                    key_span: 0..0,
                    value: value.into(),
                };
                let mut entries: Box<[_]> = map.iter().map(entry).collect();
                entries.sort_by(|a, b| a.key.cmp(&b.key));
                Shape::Mapping(Rc::new(Mapping { entries, merges: [].into(), is_flow: true }))
            }
            scalar => Shape::Text(scalar.to_string().into()),
        };
        Self { start: 0, end: 0, shape }
    }
}
