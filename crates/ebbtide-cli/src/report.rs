//! `stats`, `ls` and `trim`.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use ebbtide::Size;
use ebbtide::internal::observe;
use serde_json::{Value, json};

use crate::Failure;
use crate::arguments::Target;

pub(crate) fn print_json(value: &Value) -> Result<(), Failure> {
    // JSON itself escapes only the first 32 controls. Any that are left are inside strings.
    let spell = |c| if acts(c) && c != '\n' { format!("\\u{:04x}", c as u32) } else { c.into() };
    let text: String = format!("{value:#}").chars().map(spell).collect();
    Ok(writeln!(io::stdout(), "{text}")?)
}

pub(crate) fn stats(target: &Target, json: bool) -> Result<(), Failure> {
    let stats = observe(&target.address()?)?;
    if json {
        return print_json(&json!(stats));
    }
    let mut out = io::stdout().lock();
    for (label, bytes, meaning) in [
        ("limit", stats.limit_bytes, "the most that the store may hold"),
        ("reserve", stats.reserve_bytes, "what no other tenant can take"),
        ("backed", stats.backed_bytes, "what the kernel has given it:"),
        ("  live", stats.live_bytes, "objects that something holds"),
        ("  slack", stats.slack_bytes, "the rest of their pages"),
        ("  warm", stats.warm_bytes, "free, kept for reuse; `ebbtide trim` returns it"),
        ("  bookkeeping", stats.bookkeeping_bytes, "the shared table"),
        ("  returning", stats.returning_bytes, "on its way back to the kernel"),
        ("spilled", stats.spilled_bytes, "objects that are on disk"),
        ("pinned", stats.pinned_bytes, "live or warm, and registered with a GPU"),
        ("peak", stats.peak_bytes, "the most that its objects have taken"),
    ] {
        writeln!(out, "{label:<14}{:>11}  {meaning}", Size(bytes))?;
    }
    for (label, count) in
        [("objects", stats.objects), ("names", stats.names), ("processes", stats.members)]
    {
        writeln!(out, "{label:<14}{count:>11}")?;
    }
    Ok(writeln!(out, "{:<14}{:>11}", "tenant", inert(&stats.tenant))?)
}

pub(crate) fn list(target: &Target, json: bool) -> Result<(), Failure> {
    let names = target.connect()?.names()?;
    if json {
        let entries = names.iter().map(|entry| {
            json!({
                "name": entry.name,
                "bytes": entry.bytes,
                "age_seconds": entry.age.as_secs_f64(),
                "expires_in_seconds": entry.expires_in.map(|left| left.as_secs_f64()),
            })
        });
        return print_json(&entries.collect());
    }
    let mut out = BufWriter::new(io::stdout().lock());
    writeln!(out, "{:>10}  {:>6}  {:>7}  NAME", "SIZE", "AGE", "EXPIRES")?;
    for entry in names {
        let expires = entry.expires_in.map_or_else(|| "never".into(), roughly);
        writeln!(
            out,
            "{:>10}  {:>6}  {expires:>7}  {}",
            Size(entry.bytes),
            roughly(entry.age),
            inert(&entry.name)
        )?;
    }
    Ok(out.flush()?)
}

pub(crate) fn trim(target: &Target, json: bool) -> Result<(), Failure> {
    let store = target.connect()?;
    let before = store.stats()?.backed_bytes;
    store.trim()?;
    let after = store.stats()?.backed_bytes;
    let returned = before.saturating_sub(after);
    if json {
        return print_json(&json!({ "returned_bytes": returned, "backed_bytes": after }));
    }
    Ok(writeln!(io::stdout(), "returned {}; the store now holds {}", Size(returned), Size(after))?)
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
fn acts(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

pub(crate) fn inert(text: &str) -> String {
    let spell = |c| if acts(c) || c == '\\' { c.escape_default().to_string() } else { c.into() };
    text.chars().map(spell).collect()
}
