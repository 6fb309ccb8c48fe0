//! Waiting for a name, or for the lock under which to make it.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ebbtide::internal::{Awaited, NameLock, Session, excerpt};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::errors::invalid_input;
use crate::waiting::blocking;

thread_local! {
    /// The process, store and name of each factory that this thread is in.
    static FACTORIES: RefCell<Vec<(u32, u64, String)>> = const { RefCell::new(Vec::new()) };
}

/// Of all who ask at once, one at a time runs `make`, until the name exists.
pub(crate) fn find_or_make(
    py: Python<'_>,
    session: &Arc<Session>,
    name: &str,
    timeout: Option<Duration>,
    make: impl FnOnce() -> PyResult<ebbtide::Ref>,
) -> PyResult<ebbtide::Ref> {
    let this = (std::process::id(), session.store_id(), name.to_owned());
    if FACTORIES.with_borrow(|running| running.contains(&this)) {
        return Err(invalid_input(format!(
            "the factory of {:?} asks for that same name, and would wait for ever",
            excerpt(name)
        )));
    }
    match blocking(py, timeout, |deadline| NameLock::or_object(session, name, deadline))? {
        Awaited::Found(object) => Ok(object),
        Awaited::Locked(_lock) => {
            FACTORIES.with_borrow_mut(|running| running.push(this.clone()));
            let made = make();
            FACTORIES.with_borrow_mut(|running| running.retain(|other| *other != this));
            made
        }
        Awaited::TimedOut => Err(PyTimeoutError::new_err(format!(
            "another thread or process is still making {:?}. Pass a longer timeout.",
            excerpt(name)
        ))),
    }
}
