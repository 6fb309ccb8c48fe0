//! Messages on standard error, and JSON on standard output.

use std::io::{self, Write};

use serde_json::Value;

use crate::failure::Failure;
use crate::wording::acts;

/// One write, and no panic if standard error is closed.
pub(crate) fn say(message: impl std::fmt::Display) {
    let _ = io::stderr().write_all(format!("ebbtide: {message}\n").as_bytes());
}

pub(crate) fn print_json(value: &Value) -> Result<(), Failure> {
    // JSON itself escapes only the first 32 controls. Any that are left are inside strings.
    let spell = |c| if acts(c) && c != '\n' { format!("\\u{:04x}", c as u32) } else { c.into() };
    let text: String = format!("{value:#}").chars().map(spell).collect();
    Ok(writeln!(io::stdout(), "{text}")?)
}
