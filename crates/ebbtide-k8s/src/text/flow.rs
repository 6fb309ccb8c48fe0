//! Adding to collections in brackets, which covers JSON.

use serde_json::Value;

use super::source::Source;
use super::splice::Splice;
use crate::tree::Node;

/// Our own strings need quotes only where they would read as numbers.
pub(super) fn plain(text: &str) -> String {
    if text.bytes().all(|byte| byte.is_ascii_digit()) { format!("\"{text}\"") } else { text.into() }
}

pub(super) struct Flow<'a> {
    source: &'a Source,
    is_json: bool,
    /// After a colon or a comma.
    space: &'static str,
}

/// How to spread a value over lines.
#[derive(Clone, Copy)]
struct Spread<'a> {
    /// A line break, and the indentation of the line on which the value starts.
    margin: &'a str,
    step: &'a str,
}

impl<'a> Flow<'a> {
    /// Quotes and spaces as the keys of `holder` are.
    pub fn like(source: &'a Source, holder: &Node) -> Self {
        let mapping = holder.mapping().filter(|mapping| mapping.is_flow);
        let key = mapping.and_then(|mapping| mapping.entries.first()).map(|entry| &entry.key_span);
        let Some(key) = key else {
            return Self { source, is_json: mapping.is_some(), space: " " };
        };
        let is_json = source.text[key.start..].starts_with('"');
        let after_colon = source.text[key.end..].trim_start().strip_prefix(':').unwrap_or(" ");
        let is_tight = is_json && !after_colon.starts_with(char::is_whitespace);
        Self { source, is_json, space: if is_tight { "" } else { " " } }
    }

    /// Writes a list of `item` where there is `null`, or nothing.
    pub fn fill(&self, null: &Node, item: &Value) -> Splice {
        let list = self.render(&vec![item.clone()].into(), None);
        let gap = match null.start == null.end {
            true if self.source.text[..null.start].ends_with(':') => " ",
            true => ": ",
            false => "",
        };
        Splice { range: null.start..null.end, text: format!("{gap}{list}") }
    }

    /// Adds a list's item, or with `key` a mapping's entry, after the one that spans `last`.
    pub fn append(
        &self,
        collection: &Node,
        last: Option<(usize, usize)>,
        key: Option<&str>,
        value: &Value,
    ) -> Vec<Splice> {
        let source = self.source;
        let Some((start, end)) = last else {
            return vec![Splice::insert(collection.start + 1, self.member(key, value, None))];
        };
        // Kubernetes' parser does not take `key:,` for a key without a value.
        let comma = if source.text[..end].ends_with(':') { " ," } else { "," };
        let indentation = source.indentation(start);
        if indentation.len() < source.column(start) {
            let member = self.member(key, value, None);
            return vec![Splice::insert(end, format!("{comma}{}{member}", self.space))];
        }
        let margin = source.line_break(end).to_owned() + indentation;
        let step = indentation.strip_prefix(source.indentation(collection.start)).unwrap_or("  ");
        let is_one_line_item = key.is_none() && source.line_start(end) <= start;
        let spread =
            (self.is_json && !is_one_line_item).then_some(Spread { margin: &margin, step });
        let line = margin.clone() + &self.member(key, value, spread);

        // A comment stays on its line, and a trailing comma stays the custom.
        let line_end = source.line_end(end);
        let rest = source.text[end..line_end].trim_start();
        let after_comma = rest.strip_prefix(',').map(str::trim_start);
        let ends_line = |rest: &str| rest.is_empty() || rest.starts_with('#');
        match after_comma {
            Some(rest) if ends_line(rest) => vec![Splice::insert(line_end, line + ",")],
            None if ends_line(rest) => {
                vec![Splice::insert(end, comma.into()), Splice::insert(line_end, line)]
            }
            _ => vec![Splice::insert(end, format!("{comma}{line}"))],
        }
    }

    fn member(&self, key: Option<&str>, value: &Value, spread: Option<Spread>) -> String {
        let label = key.map(|key| format!("{}:{}", self.string(key), self.space));
        label.unwrap_or_default() + &self.render(value, spread)
    }

    fn string(&self, text: &str) -> String {
        if self.is_json { Value::from(text).to_string() } else { plain(text) }
    }

    fn render(&self, value: &Value, spread: Option<Spread>) -> String {
        let (open, close, members): (_, _, Vec<_>) = match value {
            Value::Array(items) => ('[', ']', items.iter().map(|item| (None, item)).collect()),
            Value::Object(map) => ('{', '}', map.iter().map(|(k, v)| (Some(&**k), v)).collect()),
            scalar => return self.string(scalar.as_str().unwrap_or_default()),
        };
        let join = |separator: &str, spread| {
            let members = members.iter().map(|(key, value)| self.member(*key, value, spread));
            members.collect::<Vec<_>>().join(&format!(",{separator}"))
        };
        match spread {
            None => format!("{open}{}{close}", join(self.space, None)),
            Some(Spread { margin, step }) => {
                let inner = format!("{margin}{step}");
                let members = join(&inner, Some(Spread { margin: &inner, step }));
                format!("{open}{inner}{members}{margin}{close}")
            }
        }
    }
}
