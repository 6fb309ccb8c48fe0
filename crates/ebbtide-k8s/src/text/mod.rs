//! The rule, applied to files: YAML or JSON in, and the same text with insertions out.

mod block;
mod breaks;
mod diff;
mod edit;
mod flow;
mod parse;
mod source;
mod splice;
mod tree;

use std::collections::BTreeSet;

use serde_json::Value;
pub use source::{MAX_FILE_BYTES, Source};
use splice::Splice;
use tree::Document;

use crate::{Addition, Remark, Rule};

/// Why a file cannot be read, or cannot be edited safely.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Refusal {
    pub line: usize,
    pub problem: String,
}

#[derive(Default)]
pub struct Report {
    /// In the order of their lines. There are none if the file holds no workload.
    pub remarks: Vec<(usize, Remark)>,
    /// Which of the rule's `containers` were seen.
    pub matched: BTreeSet<String>,
}

impl Report {
    /// Adds what the rule says of a document, and returns its data and what that lacks.
    fn cover(
        &mut self,
        source: &Source,
        document: &Document,
        rule: &Rule,
    ) -> Result<(Value, Vec<Addition>), Refusal> {
        let (data, first) = (document.root.data(), self.remarks.len());
        let at = |path: &[_]| document.root.follow(path).at;
        let plan = rule.plan_document(&data).map_err(|m| source.refusal(at(&m.path), m.problem))?;
        for (path, remark) in plan.remarks {
            self.remarks.push((source.line_number(at(&path)), remark));
        }
        self.remarks[first..].sort_by_key(|(line, _)| *line);
        self.matched.extend(plan.matched);
        Ok((data, plan.additions))
    }
}

pub fn check(source: &Source, rule: &Rule) -> Result<Report, Refusal> {
    let mut report = Report::default();
    parse::each_document(source, |document| report.cover(source, &document, rule).map(drop))?;
    Ok(report)
}

/// Changes to a file that have been parsed again, and found to give exactly the intended data.
pub struct Patch<'a> {
    source: &'a Source,
    splices: Vec<Splice>,
    pub report: Report,
}

pub fn patch<'a>(source: &'a Source, rule: &Rule) -> Result<Patch<'a>, Refusal> {
    let mut patch = Patch { source, splices: Vec::new(), report: Report::default() };
    parse::each_document(source, |document| {
        let (data, additions) = patch.report.cover(source, &document, rule)?;
        if !additions.is_empty() {
            breaks::refuse_old_breaks(source, &document)?;
            patch.splices.extend(edit::splices(source, &document, data, &additions)?);
        }
        Ok(())
    })?;
    Ok(patch)
}

impl Patch<'_> {
    pub fn is_empty(&self) -> bool {
        self.splices.is_empty()
    }

    pub fn text(&self) -> String {
        splice::apply(&self.source.text, 0..self.source.text.len(), &self.splices)
    }

    /// In the encoding that the file had.
    pub fn bytes(&self) -> Vec<u8> {
        self.source.encode(self.text())
    }

    /// The body of a unified diff.
    pub fn hunks(&self) -> String {
        diff::hunks(&self.source.text, &self.splices)
    }
}
