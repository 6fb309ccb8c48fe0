//! `k8s patch`.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::PathBuf;

use ebbtide_k8s::{Patch, Rule};

use super::files::{Input, Replacement, gather};
use crate::failure::Failure;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Output {
    Whole,
    Diff,
    InPlace,
}

/// Writes nothing unless every input can be patched.
pub(super) fn patch(paths: &[PathBuf], rule: &Rule, output: Output) -> Result<(), Failure> {
    let inputs = gather(paths)?;
    if output == Output::InPlace && inputs.iter().any(|input| matches!(input, Input::Standard)) {
        return Err(Failure::BadInput("--in-place needs files, not standard input.".into()));
    }
    let (mut printed, mut rewritten) = (Vec::new(), Vec::new());
    let (mut account, mut matched, mut is_refused) = (String::new(), BTreeSet::new(), false);
    for input in &inputs {
        let done = input.process(|source| {
            let patch = ebbtide_k8s::patch(source, rule)?;
            match output {
                Output::Whole if inputs.len() == 1 => printed = patch.bytes(),
                Output::Whole => append_to_stream(&mut printed, &patch.text()),
                _ if patch.is_empty() => {}
                Output::Diff => printed.extend(diff(input, &patch).bytes()),
                Output::InPlace => rewritten.push((input, patch.bytes())),
            }
            Ok(patch.report)
        });
        let Some(report) = done else {
            is_refused = true;
            continue;
        };
        if report.remarks.is_empty() && report.unknown.is_empty() {
            account += &(input.tell("left alone: it holds no workload") + "\n");
        }
        let remarks = report.remarks.iter().chain(&report.unknown);
        account.extend(remarks.map(|(line, remark)| input.cite(*line, remark) + "\n"));
        matched.extend(report.matched);
    }
    let unwritten = |why: &str| Failure::BadInput(format!("{why}, so nothing was written."));
    if is_refused {
        return Err(unwritten("the input has errors"));
    }
    rule.expect_matched(&matched).map_err(|why| unwritten(&why))?;
    replace(rewritten)?;
    let _ = io::stderr().write_all(account.as_bytes());
    Ok(io::stdout().write_all(&printed)?)
}

/// All are on disk before the first is renamed, so a full disk changes none.
fn replace(files: Vec<(&Input, Vec<u8>)>) -> Result<(), Failure> {
    let failed = |input: &Input, error| {
        Failure::Unwritable(input.tell(format_args!("cannot replace it: {error}")))
    };
    let mut replacements = Vec::new();
    for (input, bytes) in files {
        if let Input::File { path, .. } = input {
            let replacement = Replacement::prepare(path, &bytes).map_err(|e| failed(input, e))?;
            replacements.push((input, replacement));
        }
    }
    replacements.into_iter().try_for_each(|(input, new)| new.commit().map_err(|e| failed(input, e)))
}

/// Even the first file gets a `---`, or kubectl would take a stream that starts with `{` for JSON.
fn append_to_stream(stream: &mut Vec<u8>, text: &str) {
    let text = text.trim_start_matches('\u{feff}');
    let is_content = |line: &&str| !matches!(line.trim_start().chars().next(), None | Some('#'));
    let marker = match text.lines().find(is_content) {
        Some(line) if line.starts_with("---") => "",
        Some(line) if line.starts_with('%') => {
            if stream.is_empty() {
                ""
            } else {
                "...\n"
            }
        }
        _ => "---\n",
    };
    if stream.last().is_some_and(|last| *last != b'\n') {
        stream.push(b'\n');
    }
    stream.extend(marker.bytes().chain(text.bytes()));
}

fn diff(input: &Input, patch: &Patch) -> String {
    let name = input.name();
    // `patch` and git read such names as C strings.
    let needs_quotes = |byte: u8| !byte.is_ascii_graphic() || matches!(byte, b'"' | b'\\');
    let spell = |byte| match needs_quotes(byte) && byte != b' ' {
        true => format!("\\{byte:03o}"),
        false => char::from(byte).into(),
    };
    let name = match name.bytes().any(needs_quotes) {
        true => format!("\"{}\"", name.bytes().map(spell).collect::<String>()),
        false => name,
    };
    format!("--- {name}\n+++ {name}\n{}", patch.hunks())
}
