//! Finding the stores that other processes name, and keeping those that this one has named.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ebbtide::Error;
use ebbtide::internal::{Job, Locator, Session, find_session};
use pyo3::prelude::*;

use crate::errors::invalid_input;
use crate::hooks::hooks;
use crate::waiting::attempt;

/// A private store ends with its last member, so whoever tells another process of one stays a
/// member until it closes the store. Locked only by threads that are attached to the interpreter,
/// which a `fork` waits for.
static KEPT: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());

fn kept() -> MutexGuard<'static, Vec<Arc<Session>>> {
    KEPT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn keep(session: &Arc<Session>) {
    let mut kept = kept();
    if !kept.iter().any(|known| Arc::ptr_eq(known, session)) {
        kept.retain(|known| known.check_keeper().is_ok());
        kept.push(session.clone());
    }
}

pub(crate) fn stop_keeping(session: &Arc<Session>) {
    kept().retain(|known| !Arc::ptr_eq(known, session));
}

/// What another process needs for [`reach`].
pub(crate) fn introduce(session: &Arc<Session>) -> Vec<u8> {
    keep(session);
    session.locator(std::process::id()).to_bytes()
}

pub(crate) fn current_job(py: Python<'_>) -> PyResult<Job> {
    let text: String = hooks()?.current_job.bind(py).call0()?.extract()?;
    Job::parse(&text).ok_or_else(|| invalid_input("EBBTIDE_JOB is not a job"))
}

/// This process's session with a store that another process has named.
pub(crate) fn reach(
    py: Python<'_>,
    locator: &[u8],
    timeout: Option<Duration>,
) -> PyResult<Result<Arc<Session>, Error>> {
    if let Some(session) = Locator::store_id_in(locator).and_then(find_session) {
        return Ok(Ok(session));
    }
    let job = current_job(py)?;
    attempt(py, timeout, |deadline| {
        ebbtide::internal::reach(&Locator::from_bytes(locator)?, job, deadline)
    })
}

#[pyfunction]
pub(crate) fn derive_job(key: &[u8], root_pid: u32) -> String {
    Job::derive(key, root_pid).to_string()
}

#[pyfunction]
pub(crate) fn is_job(text: &Bound<'_, PyAny>) -> bool {
    text.extract::<String>().is_ok_and(|text| Job::parse(&text).is_some())
}
