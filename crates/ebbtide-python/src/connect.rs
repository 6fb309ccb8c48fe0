//! Joining and starting stores.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use ebbtide::Config;
use ebbtide::internal::{Address, Launcher, open_session, parse_disk_size};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::sessions::{current_job, reach};
use crate::store::Store;
use crate::waiting::{USUAL_WAIT, blocking, duration};

/// Joins the store at `socket`, or else the job's own, which is started if need be.
#[pyfunction]
pub(crate) fn connect(
    py: Python<'_>,
    socket: Option<Vec<u8>>,
    launcher: Vec<OsString>,
    timeout: f64,
) -> PyResult<Store> {
    let job = current_job(py)?;
    let session = blocking(py, duration("timeout", Some(timeout))?, |deadline| match socket {
        Some(socket) => open_session(&Address::from_bytes(&socket), job, deadline),
        None => job.connect(&Launcher(launcher), deadline),
    });
    session.map(Store::new)
}

/// Starts a further private store.
#[pyfunction]
pub(crate) fn start_store(
    py: Python<'_>,
    launcher: Vec<OsString>,
    limit: Option<&str>,
    retain: Option<&str>,
    spill_dir: Option<Vec<u8>>,
    spill_limit: Option<&str>,
) -> PyResult<Store> {
    let mut config = Config::default()
        .retain(retain.map(str::parse).transpose().or_raise()?.unwrap_or_default());
    if let Some(limit) = limit {
        config = config.limit(limit.parse().or_raise()?);
    }
    if let Some(limit) = spill_limit {
        config = config.spill_limit(parse_disk_size(limit).or_raise()?);
    }
    let config = spill_dir.into_iter().map(OsString::from_vec).fold(config, Config::spill_dir);
    let (job, launcher) = (current_job(py)?, Launcher(launcher));
    blocking(py, USUAL_WAIT, |deadline| job.start_store(config, &launcher, deadline))
        .map(Store::new)
}

/// Unpickles a `Store`.
#[pyfunction]
pub(crate) fn rejoin(py: Python<'_>, locator: &[u8]) -> PyResult<Store> {
    reach(py, locator, USUAL_WAIT)?.map(Store::new).or_raise()
}

#[pyfunction]
pub(crate) fn parse_size(text: &str) -> PyResult<u64> {
    Ok(text.parse::<ebbtide::Size>().or_raise()?.0)
}
