//! Counting a process's payload by the route that it takes.

use std::sync::Mutex;

use crate::figures::Figure;
use crate::lock::lock_briefly;
use crate::post::{Label, new_sheet};
use crate::route::Route;
use crate::sheet::Sheet;

static SHEETS: Mutex<Vec<(Route, Option<Sheet>)>> = Mutex::new(Vec::new());

/// Adds to this process's sheet for the route.
pub fn count(route: Route, batches: u64, bytes: u64) {
    let open = |route: &Route| new_sheet(Label::Route(route.clone()));
    if let Some(mut sheets) = lock_briefly(&SHEETS)
        && let Some(sheet) = route.entry(&mut sheets, open)
    {
        sheet.add(Figure::Batches, batches);
        sheet.add(Figure::Bytes, bytes);
    }
}

/// What this process has sent through the store.
pub(crate) fn carried_bytes() -> Option<u64> {
    let sheets = lock_briefly(&SHEETS)?;
    let (_, sheet) = sheets.iter().find(|(route, _)| *route == Route::Store)?;
    Some(sheet.as_ref()?.get(Figure::Bytes))
}

/// A forked child needs sheets of its own, since each has one writer.
pub fn start_afresh() {
    if let Some(mut sheets) = lock_briefly(&SHEETS) {
        sheets.clear();
    }
}
