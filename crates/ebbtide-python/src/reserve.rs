//! Getting a draft. With `EBBTIDE_ORIGINS` set, each records the line of code that asked for it.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ebbtide::internal::{Layout, RawDraft, Session, Writer};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::hooks::hooks;
use crate::waiting::{NO_WAIT, attempt, blocking};

pub(crate) static RECORDS_ORIGINS: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::env::var("EBBTIDE_ORIGINS").unwrap_or_default();
    !["", "0", "false", "no", "off"].contains(&setting.trim().to_ascii_lowercase().as_str())
});

/// Keeps the GIL if a block can be recycled.
#[inline(always)]
pub(crate) fn reserve(
    py: Python<'_>,
    session: &Arc<Session>,
    layout: &Layout<'_>,
    writer: Writer,
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let draft = match RawDraft::recycle(session, layout, writer).or_raise()? {
        Some(draft) => draft,
        None => {
            blocking(py, timeout, |deadline| RawDraft::reserve(session, layout, writer, deadline))?
        }
    };
    if *RECORDS_ORIGINS {
        record_origin(py, &draft)?;
    }
    Ok(draft)
}

#[cold]
fn record_origin(py: Python<'_>, draft: &RawDraft) -> PyResult<()> {
    let origin: String = hooks()?.find_caller.bind(py).call0()?.extract()?;
    attempt(py, NO_WAIT, |deadline| draft.set_origin(&origin, deadline)).map(drop)
}
