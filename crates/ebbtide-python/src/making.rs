//! Waiting for a name, or for the turn to make it.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use ebbtide::internal::{Awaited, Session};
use pyo3::exceptions::PyTimeoutError;
use pyo3::prelude::*;

use crate::calls::{blocking, errors};

thread_local! {
    /// The process, store and name of each factory that this thread is in.
    static MAKING: RefCell<Vec<(u32, u64, String)>> = const { RefCell::new(Vec::new()) };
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
    if MAKING.with_borrow(|making| making.contains(&this)) {
        return Err(errors::InvalidInput::new_err(format!(
            "the factory of {name:?} asks for that same name, and would wait for ever"
        )));
    }
    match blocking(py, timeout, |deadline| session.await_name_or_turn(name, deadline))? {
        Awaited::Found(object) => Ok(object),
        Awaited::Turn(_turn) => {
            MAKING.with_borrow_mut(|making| making.push(this.clone()));
            let made = make();
            MAKING.with_borrow_mut(|making| making.retain(|other| *other != this));
            made
        }
        Awaited::TimedOut => Err(PyTimeoutError::new_err(format!(
            "another thread or process is still making {name:?}. Pass a longer timeout."
        ))),
    }
}
