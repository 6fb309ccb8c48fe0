//! The edit adds `/dev/shm` and changes nothing else, as a second parser sees it. Made twice, it
//! changes nothing more, and its diff turns the old text into the new.
#![no_main]

use ebbtide_k8s::{Report, Rule, Source, Verdict, check, patch};
use serde::Deserialize;
use serde_norway::{Deserializer, Value};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(source) = Source::decode(input.into()) else { return };
    let size_limit = input.len().is_multiple_of(2).then(|| "1048577".parse().unwrap());
    let rule = Rule { size_limit, ..Rule::default() };
    let Ok(first) = patch(&source, &rule) else { return };
    assert_eq!(lacks_a_mount(&check(&source, &rule).unwrap()), !first.is_empty());
    if first.is_empty() {
        return assert_eq!(first.bytes(), input);
    }

    let (edited, new) = (Source::decode(first.bytes()).unwrap(), first.text());
    let second = patch(&edited, &rule).unwrap();
    assert!(second.is_empty() && !lacks_a_mount(&second.report), "not idempotent:\n{new}");

    let Ok(old) = std::str::from_utf8(input) else { return };
    assert_eq!(apply(&first.hunks(), old), new);
    if let Some(before) = documents(old).filter(|_| !may_repeat_an_anchor(old)) {
        let after = documents(&new).unwrap_or_else(|| panic!("no longer YAML:\n{new}"));
        assert!(only_gains(&Value::Sequence(before), &Value::Sequence(after)), "changed:\n{new}");
    }
});

fn lacks_a_mount(report: &Report) -> bool {
    report.remarks.iter().any(|(_, remark)| matches!(remark.verdict, Verdict::Missing(_)))
}

/// The second parser then gives the next anchor the same number, and confuses their aliases.
fn may_repeat_an_anchor(text: &str) -> bool {
    let ends_name = |letter: char| !letter.is_ascii_alphanumeric() && !"-_".contains(letter);
    let mut seen = std::collections::HashSet::new();
    !text.split('&').skip(1).all(|rest| seen.insert(rest.split(ends_name).next()))
}

fn documents(text: &str) -> Option<Vec<Value>> {
    let read = |document| Value::deserialize(document).ok();
    Deserializer::from_str(text.trim_start_matches('\u{feff}')).map(read).collect()
}

/// Whether `new` is `old`, but for a volume or a mount added here and there.
fn only_gains(old: &Value, new: &Value) -> bool {
    match (old, new) {
        (Value::Sequence(old), Value::Sequence(new)) => have_only_gained(old, new),
        (Value::Tagged(old), Value::Tagged(new)) => {
            old.tag == new.tag && only_gains(&old.value, &new.value)
        }
        // Kubernetes takes no collection for a key, and one may hold an alias to what was edited.
        (Value::Mapping(old), _) if old.keys().any(|key| key.is_mapping() || key.is_sequence()) => {
            true
        }
        (Value::Mapping(old), Value::Mapping(new)) => {
            let is_kept = |(key, value)| {
                let before = old.get(key);
                let may_grow = matches!(Value::as_str(key), Some("volumes" | "volumeMounts"));
                before.is_some_and(|before| only_gains(before, value))
                    || may_grow && has_our_item(before.unwrap_or(&Value::Null), value)
            };
            old.keys().all(|key| new.contains_key(key)) && new.iter().all(is_kept)
        }
        _ => old == new,
    }
}

fn have_only_gained(old: &[Value], new: &[Value]) -> bool {
    old.len() == new.len() && old.iter().zip(new).all(|(old, new)| only_gains(old, new))
}

fn has_our_item(old: &Value, new: &Value) -> bool {
    let is_ours = |item: &Value| {
        item["name"].as_str().is_some_and(|name| name.starts_with("dshm"))
            && (item["mountPath"] == "/dev/shm" || item["emptyDir"]["medium"] == "Memory")
    };
    let items = old.as_sequence().map(Vec::as_slice).or(old.is_null().then_some(&[]));
    let Some((old, new)) = items.zip(new.as_sequence()) else { return false };
    let mut ends = [new.split_first(), new.split_last()].into_iter().flatten();
    ends.any(|(item, rest)| is_ours(item) && have_only_gained(old, rest))
}

/// As `patch` does, with no fuzz.
fn apply(hunks: &str, old: &str) -> String {
    let (mut old, mut new) = ((1..).zip(old.split_inclusive('\n')).peekable(), String::new());
    let mut lines = hunks.split_inclusive('\n').peekable();
    while let Some(line) = lines.next() {
        let is_unended = lines.next_if(|next| next.starts_with('\\')).is_some();
        let text = &line[1..line.len() - usize::from(is_unended)];
        match &line[..1] {
            "@" => {
                let first: usize = line[4..line.find(',').unwrap()].parse().unwrap();
                new.extend(std::iter::from_fn(|| Some(old.next_if(|(at, _)| *at < first)?.1)));
            }
            "+" => new += text,
            sign => {
                assert_eq!(old.next().map(|(_, line)| line), Some(text));
                new += if sign == " " { text } else { "" };
            }
        }
    }
    new.extend(old.map(|(_, line)| line));
    new
}
