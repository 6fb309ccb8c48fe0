//! `k8s check`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use ebbtide_k8s::{Rule, Verdict};
use serde_json::json;

use super::files::gather;
use crate::failure::Failure;
use crate::output::{print_json, say};
use crate::wording::counted;

pub(super) fn check(paths: &[PathBuf], rule: &Rule, json: bool) -> Result<(), Failure> {
    let inputs = gather(paths)?;
    let (mut findings, mut lines, mut skips) = (Vec::new(), String::new(), String::new());
    let (mut matched, mut workloads, mut is_refused) = (BTreeSet::new(), 0, false);
    let mut count = 0;
    let options: String =
        rule.containers.iter().map(|name| format!(" --container {name}")).collect();
    for input in &inputs {
        let Some(report) = input.process(|source| ebbtide_k8s::check(source, rule)) else {
            is_refused = true;
            continue;
        };
        matched.extend(report.matched);
        workloads += report.workloads;
        for (line, remark) in report.remarks.into_iter().chain(report.unknown) {
            let (problem, fix) = match remark.verdict {
                Verdict::Missing(container) => (
                    format!("{container} has only the default /dev/shm of 64 MiB"),
                    format!("run `ebbtide k8s patch --in-place{options}` on this file"),
                ),
                Verdict::Mistake { problem, fix } => (problem, fix),
                Verdict::Skipped(_) | Verdict::Unknown => {
                    skips += &(input.cite(line, remark) + "\n");
                    continue;
                }
                Verdict::Fine(_) => continue,
            };
            let (file, object) = (input.name(), remark.object);
            lines += &(input.cite(line, format_args!("{object}: {problem}. Fix: {fix}")) + "\n");
            count += 1;
            findings.extend(json.then(|| {
                json!({
                    "file": file, "line": line, "object": object, "problem": problem, "fix": fix,
                })
            }));
        }
    }
    let _ = io::stderr().write_all(skips.as_bytes());
    let printed = match json {
        true => print_json(&findings.into()),
        false => io::stdout().write_all(lines.as_bytes()).map_err(Failure::Output),
    };
    say(format_args!(
        "checked {}: {}",
        counted(workloads, "workload", "workloads"),
        counted(count, "finding", "findings")
    ));
    if is_refused {
        return Err(Failure::BadInput("some input could not be checked.".into()));
    }
    rule.expect_matched(&matched).map_err(Failure::BadInput)?;
    if count == 0 { printed } else { Err(Failure::Findings) }
}
