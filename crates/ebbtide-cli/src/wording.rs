//! Spelling for people: counts, ages, and other programs' names, which may hold any bytes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use ebbtide::Stats;
use ebbtide::internal::excerpt;
use ebbtide_census::Process;

fn spell(text: &OsStr, valid: impl Fn(&str) -> String) -> String {
    let chunks = text.as_bytes().utf8_chunks();
    chunks
        .map(|chunk| format!("{}{}", valid(chunk.valid()), chunk.invalid().escape_ascii()))
        .collect()
}

/// For JSON, which has no way to write bytes that are not UTF-8. They become `\xff`.
pub(crate) fn unicode(text: impl AsRef<OsStr>) -> String {
    spell(text.as_ref(), str::to_owned)
}

/// For a terminal.
pub(crate) fn shown(text: impl AsRef<OsStr>) -> String {
    spell(text.as_ref(), inert)
}

/// A command line without its program's directory, which would crowd out the rest.
pub(crate) fn brief(process: &Process, most_chars: usize) -> String {
    let line = process.command.as_bytes();
    let program = line.split(|byte| *byte == b' ').next().unwrap_or_default();
    let start = program.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
    let text = shown(OsStr::from_bytes(&line[start..]));
    match text.char_indices().nth(most_chars) {
        Some((end, _)) => marked(text[..end].into(), true),
        None => marked(text, process.is_command_cut),
    }
}

/// Of a store's caches, rounded down. `None` if they have had no lookup.
pub(crate) fn hit_rate(stats: &Stats) -> Option<String> {
    let (hits, misses) = (u128::from(stats.cache_hits), u128::from(stats.cache_misses));
    (100 * hits).checked_div(hits + misses).map(|percent| format!("{percent}%"))
}

/// One shell word that is safe both to show and to paste.
pub(crate) fn quoted(word: impl AsRef<OsStr>) -> String {
    let word = word.as_ref();
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+:,@".contains(byte);
    match word.to_str() {
        Some(text) if word.as_bytes().iter().all(is_plain) => text.into(),
        Some(text) if inert(text) == text && survives_copying(text) => {
            format!("'{}'", text.replace('\'', r"'\''"))
        }
        _ => {
            let spell = |byte: &u8| match is_plain(byte) {
                true => char::from(*byte).to_string(),
                false => format!("\\{byte:03o}"),
            };
            format!("$'{}'", word.as_bytes().iter().map(spell).collect::<String>())
        }
    }
}

/// A user's own path or argument, as an error repeats it.
pub(crate) fn echoed(input: impl AsRef<OsStr>) -> String {
    excerpt(shown(input))
}

/// Whether its blanks stay what they are in a page, a chat or a ticket.
fn survives_copying(text: &str) -> bool {
    !text.contains("  ") && !text.contains(|c: char| c.is_whitespace() && c != ' ')
}

/// `text`, with a mark if there was more.
pub(crate) fn marked(text: String, is_cut: bool) -> String {
    if is_cut { text + "…" } else { text }
}

pub(crate) fn counted(count: usize, one: &str, many: &str) -> String {
    format!("{count} {}", if count == 1 { one } else { many })
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// With one decimal, unless that is zero.
pub(crate) fn tenths(number: f64) -> String {
    ((number * 10.0).round() / 10.0).to_string()
}

pub(crate) fn seconds(time: f64) -> String {
    match time {
        ..0.001 => format!("{:.0} µs", time * 1e6),
        ..0.01 => format!("{} ms", tenths(time * 1e3)),
        ..1.0 => format!("{:.0} ms", time * 1e3),
        _ => format!("{} s", tenths(time)),
    }
}

pub(crate) fn joined(pids: &[u32], separator: &str) -> String {
    pids.iter().map(u32::to_string).collect::<Vec<_>>().join(separator)
}

pub(crate) fn roughly(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7_200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3_600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

/// Whether a terminal would act on it, or use it to reorder the line.
pub(crate) fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(crate) fn inert(text: &str) -> String {
    let spell = |c| if acts(c) || c == '\\' { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_word_back_exactly() {
        let words: [&[u8]; 6] =
            [b"/plain", b"it's $(a) `b` *", b"\x1b[2J\n1", b"\xff\\n'", "é!".as_bytes(), b"a\\"];
        for word in words {
            let text = quoted(OsStr::from_bytes(word));
            assert!(!text.contains(char::is_control), "{text:?}");
            let echo = Command::new("bash").arg("-c").arg(format!("printf %s {text}")).output();
            assert_eq!(echo.unwrap().stdout, word, "{text}");
        }
    }
}
