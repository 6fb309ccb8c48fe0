//! Adding to collections in block style, indented as their neighbours are.

use serde_json::Value;

use super::flow::plain;
use super::source::Source;
use super::splice::Splice;
use crate::tree::{Mapping, Node, Shape};

pub(super) struct Block<'a> {
    source: &'a Source,
    /// How far a mapping stands in from its key.
    step: usize,
    /// How far a dash stands in from its list's key.
    dash_step: usize,
    /// How far an item stands in from its dash.
    item_step: usize,
}

impl<'a> Block<'a> {
    /// Takes each measure from the last of `nodes` that shows it.
    pub fn like(source: &'a Source, nodes: &[&Node]) -> Self {
        let mut block = Self { source, step: 2, dash_step: 0, item_step: 2 };
        for node in nodes {
            let Some(mapping) = node.mapping().filter(|mapping| !mapping.is_flow) else { continue };
            let depth = |at| source.column(at).saturating_sub(source.column(node.start));
            // A few entries are enough to tell, however many there are.
            for value in mapping.entries.iter().take(32).rev().map(|entry| &entry.value) {
                match &value.shape {
                    Shape::Mapping(inner) if !inner.is_flow => {
                        block.step = depth(value.start).max(1);
                    }
                    Shape::List { is_flow: false, .. } => {
                        let dash = first_dash(source, value);
                        block.dash_step = depth(dash);
                        if let Some(gap) = item_step(source, dash) {
                            block.item_step = gap;
                        }
                    }
                    _ => {}
                }
            }
        }
        block
    }

    /// Adds `key` and a list of `item` to a mapping.
    pub fn add_list(&self, node: &Node, mapping: &Mapping, key: &str, item: &Value) -> Splice {
        let column = self.source.column(node.start);
        let mut lines = vec![format!("{}{key}:", " ".repeat(column))];
        self.item_lines(&mut lines, item, column + self.dash_step, self.item_step);
        if self.can_be_followed(node) {
            return self.after(node.end, column, &lines);
        }
        match mapping.in_written_order()[..] {
            [.., previous, _] => self.after(previous.value.end, column + 1, &lines),
            _ => self.before(node.start, &lines),
        }
    }

    /// Gives `item` to a key of `holder` that has no value.
    pub fn fill(&self, holder: &Node, nothing: &Node, item: &Value) -> Splice {
        let (column, mut lines) = (self.source.column(holder.start), Vec::new());
        self.item_lines(&mut lines, item, column + self.dash_step, self.item_step);
        self.after(nothing.end, column + 1, &lines)
    }

    /// Adds `item` to a list: at its end if that `can_be_followed`, and else at its start.
    pub fn add_item(&self, list: &Node, item: &Value) -> Splice {
        let dash = first_dash(self.source, list);
        let (column, mut lines) = (self.source.column(dash), Vec::new());
        self.item_lines(&mut lines, item, column, item_step(self.source, dash).unwrap_or(2));
        match self.can_be_followed(list) {
            true => self.after(list.end, column + 1, &lines),
            false => self.before(dash, &lines),
        }
    }

    /// A line after a block scalar that ends the file would add a line break to its value.
    pub fn can_be_followed(&self, node: &Node) -> bool {
        self.source.next_line_start(node.end).is_some() || !node.ends_in_block_scalar()
    }

    /// Comments directly below that start at `comment_column` or beyond stay with what is above.
    fn after(&self, end: usize, comment_column: usize, lines: &[String]) -> Splice {
        let mut at = end;
        while let Some(next) = self.source.next_line_start(at) {
            let column = self.source.indentation(next).len();
            if column < comment_column || !self.source.line(next)[column..].starts_with('#') {
                break;
            }
            at = next;
        }
        let line_break = self.source.line_break(at);
        Splice::insert(self.source.line_end(at), line_break.to_owned() + &lines.join(line_break))
    }

    /// Takes over the indentation at `start`, which may hold a dash, and gives it back in spaces.
    fn before(&self, start: usize, lines: &[String]) -> Splice {
        let (line_break, column) = (self.source.line_break(start), self.source.column(start));
        let text = lines.join(line_break);
        Splice::insert(start, format!("{}{line_break}{}", text.trim_start(), " ".repeat(column)))
    }

    fn item_lines(&self, lines: &mut Vec<String>, item: &Value, column: usize, item_step: usize) {
        let first = lines.len();
        self.mapping_lines(lines, item, column + item_step);
        if let Some(line) = lines.get_mut(first) {
            line.replace_range(column..=column, "-");
        }
    }

    fn mapping_lines(&self, lines: &mut Vec<String>, mapping: &Value, column: usize) {
        for (key, value) in mapping.as_object().into_iter().flatten() {
            let margin = " ".repeat(column);
            match value.as_str() {
                Some(text) => lines.push(format!("{margin}{key}: {}", plain(text))),
                None => {
                    lines.push(format!("{margin}{key}:"));
                    self.mapping_lines(lines, value, column + self.step);
                }
            }
        }
    }
}

/// A list that is a key's value has its dashes first on their lines.
fn first_dash(source: &Source, list: &Node) -> usize {
    let mut line = source.line_start(list.start);
    loop {
        let first = line + source.indentation(line).len();
        if line == 0 || source.text[first..].starts_with('-') {
            return first;
        }
        line = source.line_start(line - 1);
    }
}

/// `None` if the item starts on a later line.
fn item_step(source: &Source, dash: usize) -> Option<usize> {
    let rest = source.text[dash..source.line_end(dash).max(dash)].strip_prefix('-')?;
    let item = rest.trim_start_matches(' ');
    let gap = rest.len() - item.len();
    (gap > 0 && !item.is_empty() && !item.starts_with('#')).then_some(gap + 1)
}
