//! `trim`.

use std::io::{self, Write};

use ebbtide::Size;
use serde_json::json;

use super::options::Query;
use crate::failure::Failure;
use crate::output::print_json;

pub(super) fn trim(Query { target, json }: Query) -> Result<(), Failure> {
    let mut store = target.administer()?;
    let before = store.stats()?.backed_bytes;
    store.trim()?;
    let after = store.stats()?.backed_bytes;
    let returned = before.saturating_sub(after);
    if json {
        return print_json(&json!({ "returned_bytes": returned, "backed_bytes": after }));
    }
    Ok(writeln!(io::stdout(), "returned {}; the store now holds {}", Size(returned), Size(after))?)
}
