//! The `/dev/shm` rule, for `ebbtide.k8s`.

use ebbtide::Error;
use ebbtide_k8s::{Malformed, Rule, Step, Verdict};
use pyo3::prelude::*;
use serde_json::json;

use crate::errors::to_python;

/// From a manifest to what it lacks, both as JSON.
#[pyfunction]
pub(crate) fn plan_shm(
    py: Python<'_>,
    manifest: &str,
    containers: Vec<String>,
    size_limit: Option<&str>,
) -> PyResult<String> {
    let plan = py.detach(|| plan(manifest, containers, size_limit));
    plan.map_err(|problem| to_python(Error::InvalidInput(problem)))
}

fn plan(manifest: &str, containers: Vec<String>, size: Option<&str>) -> Result<String, String> {
    let rule = Rule { containers, size_limit: size.map(str::parse).transpose()? };
    let data = serde_json::from_str(manifest).map_err(|error| format!("bad manifest: {error}"))?;
    let plan = rule.for_fragment(&data).map_err(describe)?;
    rule.expect_matched(&plan.matched)?;
    let remarks = plan
        .remarks
        .iter()
        .map(|(_, remark)| (matches!(remark.verdict, Verdict::Mistake { .. }), remark.to_string()));
    Ok(json!({ "additions": plan.additions, "remarks": remarks.collect::<Vec<_>>() }).to_string())
}

fn describe(Malformed { path, problem }: Malformed) -> String {
    let spell = |step| match step {
        Step::Key(key) => format!(".{key}"),
        Step::Index(index) => format!("[{index}]"),
    };
    format!("manifest{}: {problem}", path.into_iter().map(spell).collect::<String>())
}
