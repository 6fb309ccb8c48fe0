//! Turns additions into splices, and proves that those make them.
//!
//! A node that is used through aliases is edited once, where it is written. That is right if
//! every use wants the same change, which the proof finds out.

use std::cmp::Reverse;
use std::collections::HashSet;

use ebbtide::internal::excerpt;

use super::block::Block;
use super::flow::Flow;
use super::parse::each_document;
use super::proof::Proof;
use super::source::{Refusal, Source};
use super::splice::{self, Splice};
use crate::rule::Addition;
use crate::tree::{Document, Mapping, Node, Shape, Step, Trail};

/// A written node, and the list in it or under it that grows.
type Target = (usize, usize, &'static str);

fn target(node: &Node, key: &'static str) -> Target {
    (node.start, node.end, key)
}

struct Editor<'a> {
    source: &'a Source,
    document: &'a Document,
    /// The mappings that lack a list, and are to get it.
    gaining: HashSet<Target>,
    edited: HashSet<Target>,
    /// Each with the depth of its node.
    splices: Vec<(Splice, usize)>,
}

pub(super) fn splices(
    source: &Source,
    document: &Document,
    additions: &[Addition],
) -> Result<Vec<Splice>, Refusal> {
    let trails = || additions.iter().map(|a| (document.root.follow(&a.holder), a));
    let lacking = trails().filter(|(trail, addition)| trail.last.find(addition.key).is_none());
    let gaining = lacking.map(|(trail, addition)| target(trail.last, addition.key)).collect();
    let mut editor = Editor { source, document, gaining, edited: HashSet::new(), splices: vec![] };
    editor.refuse_contested_lists()?;
    let mut proof = Proof::default();
    for (trail, addition) in trails() {
        proof.expect(addition, editor.add(&trail, addition)?);
    }
    // Where several nodes end together, the innermost must be continued first.
    editor.splices.sort_by_key(|(splice, depth)| (splice.range.start, Reverse(*depth)));
    let splices: Vec<_> =
        std::mem::take(&mut editor.splices).into_iter().map(|(splice, _)| splice).collect();
    match editor.reread(&splices).map(|edited| proof.check(&document.root, &edited)) {
        Some(Ok(())) => Ok(splices),
        result => Err(editor.explain(additions, result.and_then(Result::err))),
    }
}

impl Editor<'_> {
    /// Returns whether the item goes first in its list.
    fn add(&mut self, trail: &Trail, addition: &Addition) -> Result<bool, Refusal> {
        let (source, key, item) = (self.source, addition.key, &*addition.item);
        let found = trail.last.find(key);
        let repeated = found.as_ref().filter(|found| found.is_repeated).map(|found| found.entry);
        if let Some(entry) = trail.repeated.or(repeated) {
            let problem =
                format!("`{}` is given twice in this mapping. Keep one", excerpt(&entry.key));
            return Err(source.refusal(entry.key_span.start, problem));
        }
        let holder = found.as_ref().map_or(trail.last, |found| found.holder);
        let node = found.as_ref().map_or(holder, |found| found.entry.value.resolved());
        let (block, flow) = (Block::like(source, &trail.nodes), Flow::like(source, holder));
        let goes_first = matches!(node.shape, Shape::List { .. }) && !block.can_be_followed(node);
        if !self.edited.insert(target(node, key)) {
            return Ok(goes_first);
        }
        let is_in_block = holder.mapping().is_some_and(|mapping| !mapping.is_flow);
        let splices = match &node.shape {
            Shape::Mapping(mapping) if self.will_inherit(mapping, key) => vec![],
            Shape::Mapping(mapping) if is_in_block => {
                vec![block.add_list(node, mapping, key, item)]
            }
            Shape::Mapping(mapping) => {
                let last =
                    mapping.in_written_order().pop().map(|e| (e.key_span.start, e.value.end));
                flow.append(node, last, Some(key), &vec![item.clone()].into())
            }
            Shape::List { is_flow: false, .. } => vec![block.add_item(node, item)],
            Shape::List { items, .. } => {
                flow.append(node, items.last().map(|last| (last.start, last.end)), None, item)
            }
            _ if is_in_block && node.start == node.end => vec![block.fill(holder, node, item)],
            _ => vec![flow.fill(node, item)],
        };
        let depth = trail.nodes.len() + usize::from(found.is_some());
        self.splices.extend(splices.into_iter().map(|splice| (splice, depth)));
        Ok(goes_first)
    }

    fn will_inherit(&self, mapping: &Mapping, key: &'static str) -> bool {
        mapping.bases().map(Node::resolved).any(|base| {
            self.gaining.contains(&target(base, key))
                || base.mapping().is_some_and(|base| self.will_inherit(base, key))
        })
    }

    /// In YAML a mapping's own key beats a merged one. In Kubernetes the later one does.
    fn refuse_contested_lists(&self) -> Result<(), Refusal> {
        for mapping in self.document.merging.iter().filter_map(|node| node.mapping()) {
            for key in ["volumeMounts", "volumes"] {
                let Some((own, merge)) = mapping.own(key).last().zip(mapping.merges.last()) else {
                    continue;
                };
                let is_merged = || mapping.bases().any(|base| base.find(key).is_some());
                if own.key_span.start < merge.key_span.start
                    && (is_merged() || self.will_inherit(mapping, key))
                {
                    let problem = format!(
                        "Kubernetes would let this merge key replace the `{key}` above it. Move \
                         `<<` to the top of its mapping"
                    );
                    return Err(self.source.refusal(merge.key_span.start, problem));
                }
            }
        }
        Ok(())
    }

    /// The data of the edited document, if it is still one document.
    fn reread(&self, splices: &[Splice]) -> Option<Node> {
        let extent = &self.document.extent;
        splice::fit(extent, splices).then_some(())?;
        let edited = Source::of(splice::apply(&self.source.text, extent.clone(), splices));
        let mut results = Vec::new();
        let read = each_document(&edited, |document| {
            results.push(document.root);
            Ok(())
        });
        results.pop().filter(|_| read.is_ok() && results.is_empty())
    }

    /// Blames an alias on the way to the wrong data, or else on the way to an addition.
    fn explain(&self, additions: &[Addition], wrong: Option<Vec<Step>>) -> Refusal {
        let lists = additions.iter().map(|a| [&a.holder[..], &[Step::Key(a.key.into())]].concat());
        let trails: Vec<_> =
            wrong.into_iter().chain(lists).map(|path| self.document.root.follow(&path)).collect();
        // What is merged may also be written in place, and then shares nothing itself.
        let mut crossed = trails.iter().filter_map(|trail| trail.alias);
        let Some(alias) = crossed.find(|node| matches!(node.shape, Shape::Alias(_))) else {
            let problem = "cannot add /dev/shm to this layout without changing other data. \
                           Add it by hand";
            return self.source.refusal(trails.first().map_or(0, |trail| trail.at), problem);
        };
        let problem = format!(
            "this alias or merge key shares the data at line {} between places that need \
             different changes. Write it out in full here, or add /dev/shm by hand",
            self.source.line_number(alias.resolved().start)
        );
        self.source.refusal(alias.start, problem)
    }
}
