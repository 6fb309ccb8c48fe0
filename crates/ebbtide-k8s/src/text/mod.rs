//! The rule, applied to files: YAML or JSON in, and the same text with insertions out.

mod block;
mod breaks;
mod diff;
mod edit;
mod flow;
mod parse;
mod proof;
mod source;
mod splice;

use std::collections::BTreeSet;

pub use source::{MAX_FILE_BYTES, Refusal, Source};
use splice::Splice;

use crate::rule::{Addition, Remark, Rule};
use crate::tree::{Document, Step};

/// What the rule says of a file, by line.
#[derive(Default)]
pub struct Report {
    /// In the order of their lines. There are none if the file holds no workload.
    pub remarks: Vec<(usize, Remark)>,
    /// What else has containers, in a shape that the rule does not know.
    pub unknown: Vec<(usize, Remark)>,
    /// How many objects had their pods looked at.
    pub workloads: usize,
    /// Which of the rule's `containers` were seen.
    pub matched: BTreeSet<String>,
}

impl Report {
    /// Adds what the rule says of a document, and returns what that lacks.
    fn cover(
        &mut self,
        source: &Source,
        document: &Document,
        rule: &Rule,
    ) -> Result<Vec<Addition>, Refusal> {
        let at = |path: &[Step]| document.root.follow(path).at;
        let changes = rule.for_document(&document.root, source.is_overlay);
        let changes = changes.map_err(|m| source.refusal(at(&m.path), m.problem))?;
        let cite = |(path, remark): (Vec<Step>, _)| (source.line_number(at(&path)), remark);
        let first = self.remarks.len();
        self.remarks.extend(changes.remarks.into_iter().map(cite));
        self.remarks[first..].sort_by_key(|(line, _)| *line);
        self.unknown.extend(changes.unknown.into_iter().map(cite));
        self.workloads += changes.workloads;
        self.matched.extend(changes.matched);
        Ok(changes.additions)
    }
}

/// The files that a kustomization applies as patches, as it names them.
pub fn kustomize_patches(source: &Source) -> Result<Vec<String>, Refusal> {
    let mut paths = Vec::new();
    parse::each_document(source, |Document { root, .. }| {
        let patches = ["patches", "patchesStrategicMerge"].map(|key| root[key].items());
        let named = patches.into_iter().flatten().filter_map(|p| p.text().or(p["path"].text()));
        paths.extend(named.map(String::from));
        Ok(())
    })?;
    Ok(paths)
}

/// Applies the rule without editing.
pub fn check(source: &Source, rule: &Rule) -> Result<Report, Refusal> {
    let mut report = Report::default();
    parse::each_document(source, |document| report.cover(source, &document, rule).map(drop))?;
    Ok(report)
}

/// Changes to a file that have been parsed again, and found to give exactly the intended data.
pub struct Patch<'a> {
    source: &'a Source,
    splices: Vec<Splice>,
    /// What was added, skipped and found.
    pub report: Report,
}

/// Works out the edits that the rule asks for, and proves them.
pub fn patch<'a>(source: &'a Source, rule: &Rule) -> Result<Patch<'a>, Refusal> {
    let mut patch = Patch { source, splices: Vec::new(), report: Report::default() };
    parse::each_document(source, |document| {
        let additions = patch.report.cover(source, &document, rule)?;
        if !additions.is_empty() {
            breaks::refuse_old_breaks(source, &document)?;
            patch.splices.extend(edit::splices(source, &document, &additions)?);
        }
        Ok(())
    })?;
    Ok(patch)
}

impl Patch<'_> {
    /// Whether the file stays as it is.
    pub fn is_empty(&self) -> bool {
        self.splices.is_empty()
    }

    /// The file's new text.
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
