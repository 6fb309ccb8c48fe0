//! `ls`.

use std::io::{self, BufWriter, Write};

use ebbtide::Size;
use serde_json::json;

use super::options::Query;
use crate::failure::Failure;
use crate::output::print_json;
use crate::wording::{inert, roughly};

pub(super) fn ls(Query { target, json }: Query) -> Result<(), Failure> {
    let names = target.administer()?.names()?;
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
