//! From text to trees, within limits.

use std::collections::HashMap;
use std::iter::successors;
use std::ops::Range;
use std::rc::Rc;

use ebbtide::internal::excerpt;
use granit_parser::{
    ErrorKind, Event, Marker, Parser, ScalarStyle, ScanError, StructureStyle, options,
};
use serde::de::IgnoredAny;

use super::source::{Refusal, Source};
use crate::rule::UNRENDERED;
use crate::tree::{Document, Entry, Mapping, Node, Shape};

const MAX_DEPTH: usize = 100;
const MAX_NODES_PER_DOCUMENT: usize = 4_000_000;
/// What a file's aliases may stand for in all, counting each node as its text and `NODE_BYTES`.
const MAX_EXPANSION_BYTES: usize = 32 << 20;
const NODE_BYTES: usize = 16;

/// Hands over one document at a time, so that memory follows the largest and not the file.
pub(super) fn each_document(
    source: &Source,
    mut visit: impl FnMut(Document) -> Result<(), Refusal>,
) -> Result<(), Refusal> {
    let mut expansion_bytes = 0;
    for stream in streams(&source.text) {
        let mut builder = Builder::new(source, stream.start, expansion_bytes);
        // Both as in libyaml, from which the parser in Kubernetes descends.
        let options = options! {
            block_scalar_eof_without_line_feed: true,
            block_scalar_indent_at_least_one: true,
        };
        for event in Parser::new_from_str_with_options(&source.text[stream], options) {
            let (event, span) = event.map_err(|error| builder.invalid(&error))?;
            let span = builder.offset(&span.start)..builder.offset(&span.end);
            if let Some(document) = builder.take(event, span)? {
                visit(document)?;
            }
        }
        expansion_bytes = builder.expansion_bytes;
    }
    Ok(())
}

/// JSON objects one after another, as kubectl and jq print them, are no YAML stream together.
fn streams(text: &str) -> Vec<Range<usize>> {
    let start = text.len() - text.trim_start_matches('\u{feff}').len();
    let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<IgnoredAny>();
    let mut streams: Vec<Range<usize>> = Vec::new();
    loop {
        let from = start + values.byte_offset();
        let rest = text[from..].trim_start();
        if rest.is_empty() {
            return streams;
        }
        if !rest.starts_with('{') || !matches!(values.next(), Some(Ok(_))) {
            return std::iter::once(start..text.len()).collect();
        }
        streams.push(from..start + values.byte_offset());
    }
}

/// A finished node, with its measures once its aliases are expanded.
#[derive(Clone)]
struct Measured {
    node: Rc<Node>,
    bytes: usize,
    depth: usize,
}

/// A collection whose end is still to come.
struct Open {
    start: usize,
    anchor: usize,
    is_mapping: bool,
    is_flow: bool,
    children: Vec<Node>,
    bytes: usize,
    depth: usize,
}

struct Builder<'a> {
    source: &'a Source,
    stream_start: usize,
    document_start: usize,
    expansion_bytes: usize,
    node_count: usize,
    /// The end of the last scalar, alias or bracket.
    last_end: usize,
    open: Vec<Open>,
    anchors: HashMap<usize, Measured>,
    merging: Vec<Node>,
    root: Option<Node>,
}

impl<'a> Builder<'a> {
    fn new(source: &'a Source, start: usize, expansion_bytes: usize) -> Self {
        Self {
            source,
            stream_start: start,
            document_start: start,
            expansion_bytes,
            node_count: 0,
            last_end: start,
            open: Vec::new(),
            anchors: HashMap::new(),
            merging: Vec::new(),
            root: None,
        }
    }

    fn offset(&self, marker: &Marker) -> usize {
        (self.stream_start + marker.byte_offset().unwrap_or(0)).min(self.source.text.len())
    }

    fn take(&mut self, event: Event, span: Range<usize>) -> Result<Option<Document>, Refusal> {
        match event {
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let node = self.scalar(&value, style, tag.is_some(), span);
                self.last_end = node.end;
                self.finish(node, anchor_id, value.len(), 0)?;
            }
            Event::Alias { anchor_id, .. } => self.alias(anchor_id, span)?,
            Event::SequenceStart { style, anchor_id, .. }
            | Event::MappingStart { style, anchor_id, .. } => {
                self.expect_depth(span.start, 1)?;
                let is_flow = matches!(style, StructureStyle::Flow);
                let is_mapping = matches!(event, Event::MappingStart { .. });
                let (start, children) = (span.start, Vec::new());
                self.open.push(Open {
                    start,
                    anchor: anchor_id,
                    is_mapping,
                    is_flow,
                    children,
                    bytes: 0,
                    depth: 0,
                });
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => self.close(span)?,
            Event::DocumentEnd { .. } => {
                let is_marked = self.source.text[span.start..].starts_with("...");
                let extent = self.document_start..if is_marked { span.end } else { span.start };
                (self.document_start, self.node_count) = (extent.end, 0);
                self.anchors = HashMap::new();
                let merging = std::mem::take(&mut self.merging);
                return Ok(self.root.take().map(|root| Document { extent, root, merging }));
            }
            _ => {}
        }
        Ok(None)
    }

    fn scalar(&self, value: &str, style: ScalarStyle, has_tag: bool, span: Range<usize>) -> Node {
        let text = &self.source.text;
        let Range { mut start, mut end } = span;
        let is_plain = matches!(style, ScalarStyle::Plain { .. });
        let is_block = matches!(style, ScalarStyle::Literal { .. } | ScalarStyle::Folded { .. });
        if matches!(style, ScalarStyle::Plain { implicit: true, .. }) {
            start = self.place_of_nothing(end);
            end = start;
        } else if is_block {
            // The span runs on to the next token. Blank lines before that may be content or not.
            let blanks = &value[value.trim_end_matches([' ', '\t', '\n']).len()..];
            let keeps_blank_lines = blanks.trim_end_matches('\n').contains('\n')
                || blanks.ends_with("\n\n")
                || (blanks == value && !value.is_empty());
            if !keeps_blank_lines {
                end = text[..end].trim_end_matches([' ', '\t', '\r', '\n']).len();
            } else if end < text.len() || value.ends_with('\n') {
                end = self.source.line_end(self.source.line_start(end).saturating_sub(1));
            }
        }
        let shape = match value {
            "" | "~" | "null" | "Null" | "NULL" if is_plain && !has_tag => Shape::Null,
            _ if is_block => Shape::BlockText(value.into()),
            _ => Shape::Text(value.into()),
        };
        Node { start: start.min(end), end, shape }
    }

    /// Where a value that is not written stands: just past its dash, or its colon if it has one.
    fn place_of_nothing(&self, marker: usize) -> usize {
        let (source, text) = (self.source, &self.source.text);
        if let Some(list) = self.open.last().filter(|open| !open.is_mapping && !open.is_flow) {
            let from = match list.children[..] {
                [] => Some(source.line_start(list.start)),
                _ => source.next_line_start(self.last_end),
            };
            let lines = successors(from, |at| source.next_line_start(*at));
            let mut firsts =
                lines.map(|at| at + source.indentation(at).len()).take_while(|at| *at <= marker);
            return firsts
                .find(|at| text[*at..].starts_with('-'))
                .map_or(self.last_end, |dash| dash + 1);
        }
        let rest = text[self.last_end..].trim_start_matches([' ', '\t']);
        rest.strip_prefix(':').map_or(self.last_end, |rest| text.len() - rest.len())
    }

    fn alias(&mut self, anchor: usize, span: Range<usize>) -> Result<(), Refusal> {
        let Some(Measured { node, bytes, depth }) = self.anchors.get(&anchor).cloned() else {
            return Err(self.source.refusal(span.start, "this alias is inside its own anchor"));
        };
        self.expect_depth(span.start, depth)?;
        self.expansion_bytes += bytes;
        if self.expansion_bytes > MAX_EXPANSION_BYTES {
            let limit = MAX_EXPANSION_BYTES >> 20;
            let problem = format!("the aliases expand to more than the limit of {limit} MiB");
            return Err(self.source.refusal(span.start, problem));
        }
        self.last_end = span.end;
        let alias = Node { start: span.start, end: span.end, shape: Shape::Alias(node) };
        self.finish(alias, 0, bytes, depth)
    }

    fn expect_depth(&self, at: usize, more: usize) -> Result<(), Refusal> {
        if self.open.len() + more > MAX_DEPTH { Err(self.too_deep(at)) } else { Ok(()) }
    }

    fn close(&mut self, span: Range<usize>) -> Result<(), Refusal> {
        let Some(Open { start, anchor, is_mapping, is_flow, mut children, bytes, depth }) =
            self.open.pop()
        else {
            return Ok(());
        };
        // The mapping in `[key: value]` has no bracket of its own.
        let bracket = if is_mapping { '}' } else { ']' };
        if is_flow && self.source.text[span.start..].starts_with(bracket) {
            self.last_end = span.start + 1;
        }
        let shape = match is_mapping {
            true => Shape::Mapping(self.mapping(children, is_flow)?.into()),
            false => {
                children.shrink_to_fit();
                Shape::List { items: children.into(), is_flow }
            }
        };
        let node = Node { start, end: self.last_end.max(start), shape };
        self.finish(node, anchor, bytes, depth + 1)
    }

    fn mapping(&self, children: Vec<Node>, is_flow: bool) -> Result<Mapping, Refusal> {
        let (mut entries, mut merges) = (Vec::with_capacity(children.len() / 2), Vec::new());
        let mut children = children.into_iter();
        while let (Some(key), Some(value)) = (children.next(), children.next()) {
            // `{{ x }}` is valid YAML, for a mapping whose key is a mapping.
            if is_flow && key.mapping().is_some() {
                return Err(self.source.refusal(key.start, UNRENDERED));
            }
            let written = &self.source.text[key.start..key.end];
            let name = key.text().unwrap_or(written).into();
            let entry = Entry { key: name, key_span: key.start..key.end, value };
            if written == "<<" { &mut merges } else { &mut entries }.push(entry);
        }
        entries
            .sort_unstable_by(|a, b| (&a.key, a.key_span.start).cmp(&(&b.key, b.key_span.start)));
        let mapping = Mapping { entries: entries.into(), merges: merges.into(), is_flow };
        if let Some(base) = mapping.bases().find(|base| base.mapping().is_none()) {
            return Err(self.source.refusal(base.start, "invalid YAML: `<<` takes only mappings"));
        }
        Ok(mapping)
    }

    fn finish(
        &mut self,
        node: Node,
        anchor: usize,
        bytes: usize,
        depth: usize,
    ) -> Result<(), Refusal> {
        self.node_count += 1;
        if self.node_count > MAX_NODES_PER_DOCUMENT {
            let problem =
                format!("the document passes the limit of {MAX_NODES_PER_DOCUMENT} nodes");
            return Err(self.source.refusal(node.start, problem));
        }
        let bytes = bytes + NODE_BYTES;
        if anchor != 0 {
            self.anchors.insert(anchor, Measured { node: node.clone().into(), bytes, depth });
        }
        if matches!(&node.shape, Shape::Mapping(mapping) if !mapping.merges.is_empty()) {
            self.merging.push(node.clone());
        }
        match self.open.last_mut() {
            Some(parent) => {
                parent.children.push(node);
                parent.bytes += bytes;
                parent.depth = parent.depth.max(depth);
            }
            None => self.root = Some(node),
        }
        Ok(())
    }

    fn invalid(&self, error: &ScanError) -> Refusal {
        let at = self.offset(error.marker());
        // The scanner runs ahead, so the action that derailed it may lie a little way back.
        let from = self.source.line_start(self.last_end.min(at));
        let suspects = &self.source.text[from..self.source.line_end(at).max(from)];
        let is_action = |at: &usize| {
            let before = suspects[..*at].trim_end_matches(' ');
            before.is_empty() || before.ends_with(['\r', '\n', ':', '-'])
        };
        if let Some(action) = suspects.match_indices("{{").map(|found| found.0).find(is_action) {
            return self.source.refusal(from + action, UNRENDERED);
        }
        match error.kind() {
            ErrorKind::RecursionLimitExceeded => self.too_deep(at),
            // The marker is on the scalar before the line at fault.
            ErrorKind::TabInPlainScalar => {
                let mut lines = successors(Some(at), |at| self.source.next_line_start(*at));
                let tab = lines.find(|line| self.source.indentation(*line).contains('\t'));
                self.source.refusal(tab.unwrap_or(at), "invalid YAML: indent with spaces, not tabs")
            }
            _ => self.source.refusal(at, format!("invalid YAML: {}", excerpt(error.info()))),
        }
    }

    fn too_deep(&self, at: usize) -> Refusal {
        self.source
            .refusal(at, format!("this is nested deeper than the limit of {MAX_DEPTH} levels"))
    }
}
