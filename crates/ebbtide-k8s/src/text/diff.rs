//! A unified diff. The splices say what changed, so this takes linear time, and no search.

use std::ops::Range;

use super::splice::{self, Splice};

const CONTEXT_LINES: usize = 3;

struct Change {
    old: Range<usize>,
    new: Vec<String>,
}

/// The hunks, without the names of the files. As for `patch`, only `\n` ends a line.
pub(super) fn hunks(text: &str, splices: &[Splice]) -> String {
    let lines: Vec<_> = text.split_inclusive('\n').collect();
    let changes = changes(text, &lines, splices);
    let (mut out, mut growth) = (String::new(), 0);
    for hunk in changes.chunk_by(|a, b| b.old.start - a.old.end <= 2 * CONTEXT_LINES) {
        let start = hunk[0].old.start.saturating_sub(CONTEXT_LINES);
        let end = (hunk[hunk.len() - 1].old.end + CONTEXT_LINES).min(lines.len());
        let added: usize = hunk.iter().map(|change| change.new.len() - change.old.len()).sum();
        let (first, count) = (start + 1, end - start);
        out += &format!("@@ -{first},{count} +{},{} @@\n", first + growth, count + added);
        growth += added;
        let mut done = start;
        for change in hunk {
            write(&mut out, ' ', &lines[done..change.old.start]);
            write(&mut out, '-', &lines[change.old.clone()]);
            write(&mut out, '+', &change.new);
            done = change.old.end;
        }
        write(&mut out, ' ', &lines[done..end]);
    }
    out
}

/// No splice removes a line break, so each touches one line.
fn changes(text: &str, lines: &[&str], mut splices: &[Splice]) -> Vec<Change> {
    let (mut changes, mut start) = (Vec::new(), 0);
    for (number, line) in lines.iter().enumerate() {
        let end = start + line.len();
        let is_here = |splice: &&Splice| splice.range.start < end || end == text.len();
        let (here, later) = splices.split_at(splices.iter().take_while(is_here).count());
        if !here.is_empty() {
            let edited = splice::apply(text, start..end, here);
            let mut new: Vec<_> = edited.split_inclusive('\n').map(String::from).collect();
            let mut old = number..number + 1;
            if new.first().is_some_and(|first| first == line) {
                new.remove(0);
                old.start += 1;
            } else if new.pop_if(|last| last == line).is_some() {
                old.end -= 1;
            }
            changes.push(Change { old, new });
        }
        (splices, start) = (later, end);
    }
    changes
}

fn write(out: &mut String, sign: char, lines: &[impl AsRef<str>]) {
    for line in lines.iter().map(AsRef::as_ref) {
        out.push(sign);
        out.push_str(line);
        if !line.ends_with('\n') {
            out.push_str("\n\\ No newline at end of file\n");
        }
    }
}
