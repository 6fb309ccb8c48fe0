//! Checking that an edited document has the data that it had, with the additions and no more.

use std::collections::HashMap;

use serde_json::Value;

use crate::rule::Addition;
use crate::tree::{Node, Step};

#[derive(Default)]
pub(super) struct Proof<'a> {
    /// By its list's holder and key: each item that is yet to be found, and whether it goes first.
    expected: HashMap<(&'a [Step], &'a str), (&'a Addition, bool)>,
}

impl<'a> Proof<'a> {
    pub fn expect(&mut self, addition: &'a Addition, goes_first: bool) {
        self.expected.insert((&addition.holder, addition.key), (addition, goes_first));
    }

    /// Fails with the path to the first place that is wrong.
    pub fn check(&self, old: &Node, new: &Node) -> Result<(), Vec<Step>> {
        let mut walk = Walk { proof: self, path: Vec::new(), found: 0 };
        if walk.is_same(old, new) && walk.found == self.expected.len() {
            Ok(())
        } else {
            Err(walk.path)
        }
    }
}

struct Walk<'a> {
    proof: &'a Proof<'a>,
    /// Stays at the place where a comparison fails.
    path: Vec<Step>,
    found: usize,
}

impl Walk<'_> {
    fn is_same(&mut self, old: &Node, new: &Node) -> bool {
        match (old.mapping(), new.mapping()) {
            (Some(_), Some(_)) => self.are_same_mappings(old, new),
            (None, None) if old.is_list() => {
                new.is_list() && self.are_same_items(old.items(), new.items())
            }
            (None, None) => !new.is_list() && old.text() == new.text(),
            _ => false,
        }
    }

    fn are_same_mappings(&mut self, old: &Node, new: &Node) -> bool {
        old.entries().into_keys().all(|key| new.find(key).is_some())
            && new.entries().into_iter().all(|(key, value)| {
                let expected = self.proof.expected.get(&(&self.path[..], key));
                let expected = expected.map(|(addition, first)| (addition.item.clone(), *first));
                self.at(Step::Key(key.into()), |walk| match expected {
                    Some((item, goes_first)) => {
                        walk.has_gained(&old[key], value, &item, goes_first)
                    }
                    None => old.find(key).is_some() && walk.is_same(&old[key], value),
                })
            })
    }

    fn has_gained(&mut self, old: &Node, new: &Node, item: &Value, goes_first: bool) -> bool {
        self.found += 1;
        let split = if goes_first { new.items().split_first() } else { new.items().split_last() };
        split.is_some_and(|(added, rest)| {
            (old.is_list() || old.is_null())
                && self.is_same(&item.into(), added)
                && self.are_same_items(old.items(), rest)
        })
    }

    fn are_same_items(&mut self, old: &[Node], new: &[Node]) -> bool {
        let mut pairs = old.iter().zip(new).enumerate();
        old.len() == new.len()
            && pairs.all(|(index, (old, new))| {
                self.at(Step::Index(index), |walk| walk.is_same(old, new))
            })
    }

    fn at(&mut self, step: Step, compare: impl FnOnce(&mut Self) -> bool) -> bool {
        self.path.push(step);
        compare(self) && self.path.pop().is_some()
    }
}
