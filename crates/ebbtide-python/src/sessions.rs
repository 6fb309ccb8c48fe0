//! Finding and starting stores.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ebbtide::Config;
use ebbtide::internal::{Address, Job, Launcher, Session, parse_disk_size};
use pyo3::prelude::*;

use crate::calls::{NO_WAIT, OrRaise, blocking, errors, fill_caches};
use crate::store::Store;

/// Sessions that another process has been told about. A private store ends with its last
/// member, so the teller stays one until it closes the store. Locked only under the GIL.
static LENT: Mutex<Vec<Arc<Session>>> = Mutex::new(Vec::new());

/// A store's id and address.
pub(crate) type Whereabouts = (u64, Vec<u8>);

fn lent() -> MutexGuard<'static, Vec<Arc<Session>>> {
    LENT.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn lend(session: &Arc<Session>) -> Whereabouts {
    let mut lent = lent();
    if !lent.iter().any(|known| Arc::ptr_eq(known, session)) {
        lent.retain(|known| known.check_keeper().is_ok());
        lent.push(session.clone());
    }
    (session.store_id(), session.address().to_bytes())
}

pub(crate) fn stop_lending(session: &Arc<Session>) {
    lent().retain(|known| !Arc::ptr_eq(known, session));
}

/// Every way into a store starts here.
pub(crate) fn current_job(py: Python<'_>) -> PyResult<Job> {
    fill_caches(py)?;
    let text: String = py.import("ebbtide._job")?.call_method0("current")?.extract()?;
    Job::parse(&text).ok_or_else(|| errors::InvalidInput::new_err("EBBTIDE_JOB is not a job"))
}

/// This process's session with a store that another process has named.
pub(crate) fn reach(py: Python<'_>, store_id: u64, address: &Address) -> PyResult<Arc<Session>> {
    if let Some(session) = Session::find(store_id) {
        return Ok(session);
    }
    let job = current_job(py)?;
    let session = blocking(py, NO_WAIT, |deadline| Session::open(address, job, deadline))?;
    if session.store_id() != store_id {
        return Err(errors::StoreGone::new_err(format!(
            "the store at {address} has been restarted since"
        )));
    }
    Ok(session)
}

#[pyfunction]
pub(crate) fn rejoin(py: Python<'_>, store: Whereabouts) -> PyResult<Store> {
    reach(py, store.0, &Address::from_bytes(&store.1)).map(Store::new)
}

/// With a socket, joins that store; with settings, starts a new one; else joins the job's.
#[pyfunction]
#[pyo3(signature = (socket, limit, retain, launcher, spill_dir=None, spill_limit=None))]
pub(crate) fn connect(
    py: Python<'_>,
    socket: Option<Vec<u8>>,
    limit: Option<&str>,
    retain: Option<&str>,
    launcher: Vec<OsString>,
    spill_dir: Option<Vec<u8>>,
    spill_limit: Option<&str>,
) -> PyResult<Store> {
    let (job, launcher) = (current_job(py)?, Launcher(launcher));
    let mut config = Config::default()
        .retain(retain.map(str::parse).transpose().or_raise()?.unwrap_or_default());
    if let Some(limit) = limit {
        config = config.limit(limit.parse().or_raise()?);
    }
    if let Some(limit) = spill_limit {
        config = config.spill_limit(parse_disk_size(limit).or_raise()?);
    }
    let config = spill_dir.into_iter().map(OsString::from_vec).fold(config, Config::spill_dir);
    let is_new = retain.is_some() || config != Config::default();
    let session = blocking(py, NO_WAIT, |deadline| match socket {
        Some(socket) => Session::open(&Address::from_bytes(&socket), job, deadline),
        None if is_new => job.start_store(config, &launcher, deadline),
        None => job.connect(&launcher, deadline),
    });
    session.map(Store::new)
}

#[pyfunction]
pub(crate) fn derive_job(key: &[u8], root_pid: u32) -> String {
    Job::derive(key, root_pid).to_string()
}

#[pyfunction]
pub(crate) fn is_job(text: &Bound<'_, PyAny>) -> bool {
    text.extract::<String>().is_ok_and(|text| Job::parse(&text).is_some())
}
