//! `Store`.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ebbtide::internal::{Address, Names, Object, RawDraft, Reports, Session, put_small};
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::draft::Draft;
use crate::errors::{OrRaise, exception};
use crate::hooks::hooks;
use crate::memory::allocator;
use crate::memory::buffer::{Access, Buffer};
use crate::naming::Naming;
use crate::refs::Ref;
use crate::reserve::RECORDS_ORIGINS;
use crate::unpickle::unpickle;
use crate::values::{self, Value};
use crate::waiting::{Countdown, DEFAULT_TIMEOUT_SECONDS, NO_WAIT, USUAL_WAIT, blocking, duration};
use crate::{get_or_put, parts, sessions};

/// A connection to a store, from `ebbtide.connect()`. Threads and child processes may share it.
#[pyclass(module = "ebbtide", frozen, weakref)]
pub(crate) struct Store {
    /// `None` once closed.
    session: Mutex<Option<Arc<Session>>>,
    /// Its address, and then zero. With this, a `get` borrows its ref's count and takes no lock.
    session_address: AtomicUsize,
}

impl Store {
    pub(crate) fn new(session: Arc<Session>) -> Self {
        let session_address = Arc::as_ptr(&session).addr().into();
        Self { session: Mutex::new(Some(session)), session_address }
    }

    #[inline(always)]
    fn lock(&self) -> MutexGuard<'_, Option<Arc<Session>>> {
        self.session.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline(always)]
    pub(crate) fn session(&self) -> PyResult<Arc<Session>> {
        let session = self.lock().clone();
        session.ok_or_else(|| exception("StoreGone", "this Store has been closed. Connect again."))
    }

    /// `None` if `value` has to go the long way, which also raises any error.
    #[inline(always)]
    fn put_small(&self, value: &Bound<'_, PyAny>) -> Option<ebbtide::Ref> {
        values::with_plain(value, |contents, source| {
            source.read_at_once(|bytes| put_small(self.lock().as_ref()?, contents, bytes))
        })?
    }

    /// `None` likewise.
    #[inline(always)]
    fn read_own(&self, key: &Bound<'_, PyAny>) -> Option<Object> {
        let object = key.cast_exact::<Ref>().ok()?.get().held_already()?;
        let session = object.session();
        let is_ours = Arc::as_ptr(session).addr() == self.session_address.load(Relaxed);
        is_ours.then(|| Object::try_read(session, object).ok()?)?
    }

    #[inline(never)]
    fn put_any(
        &self,
        value: &Bound<'_, PyAny>,
        naming: Option<Naming<'_>>,
        timeout: Option<Duration>,
    ) -> PyResult<Ref> {
        let (py, session) = (value.py(), self.session()?);
        let naming = naming.map(|naming| (naming, Countdown::new(timeout)));
        let plain = values::with_plain(value, |contents, source| {
            allocator::send(&session, source, contents).map_or_else(
                || {
                    values::write_plain(py, &session, contents, source, timeout)?
                        .into_ref()
                        .or_raise()
                },
                Ok,
            )
        });
        let pickled = || write_pickled(&session, value, timeout)?.into_ref().or_raise();
        let object = plain.unwrap_or_else(pickled)?;
        if let Some((naming, countdown)) = naming {
            naming.apply(py, &object, countdown.left())?.or_raise()?;
        }
        Ok(object.into())
    }

    #[inline(never)]
    fn read_any(&self, key: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Object> {
        let (py, session) = (key.py(), self.session()?);
        let read = |object: &ebbtide::Ref, countdown: Option<Countdown>| {
            if let Some(object) = Object::try_read(&session, object).or_raise()? {
                return Ok(object);
            }
            let left = match duration("timeout", timeout)? {
                NO_WAIT => USUAL_WAIT,
                given => countdown.map_or(given, Countdown::left),
            };
            blocking(py, left, |deadline| Object::read(&session, object, deadline))
        };
        if let Ok(object) = key.cast_exact::<Ref>() {
            read(object.get().held()?, None)
        } else if let Ok(name) = key.cast::<PyString>() {
            let (name, countdown) = (name.to_str()?, Countdown::new(duration("timeout", timeout)?));
            let found =
                blocking(py, countdown.left(), |until| Names(&session).lookup(name, until))?;
            read(&found.ok_or_else(|| missing(&session, name))?, Some(countdown))
        } else {
            Err(PyTypeError::new_err(format!(
                "get() takes a Ref or a name, not {}",
                key.get_type().name()?
            )))
        }
    }
}

fn missing(session: &Session, name: &str) -> PyErr {
    match session.address() {
        Address::Path(_) => PyKeyError::new_err(name.to_owned()),
        _ => exception("MissingName", name),
    }
}

fn write_pickled(
    session: &Arc<Session>,
    value: &Bound<'_, PyAny>,
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let py = value.py();
    let countdown = Countdown::new(timeout);
    let arguments =
        (value, Store::new(session.clone()), timeout.as_ref().map(Duration::as_secs_f64));
    let (parts, refs): (Vec<Bound<'_, PyAny>>, Vec<Bound<'_, Ref>>) =
        hooks()?.pack.bind(py).call1(arguments)?.extract()?;
    let children = refs.iter().map(|child| child.get().held()).collect::<PyResult<Vec<_>>>()?;
    let draft = parts::with_sources(&parts, |sources| {
        parts::write_object(py, session, sources, countdown.left())
    })?;
    if !children.is_empty() {
        blocking(py, countdown.left(), |deadline| draft.nest(&children, deadline))?;
    }
    Ok(draft)
}

fn read_pickled<'py>(
    container: &Bound<'py, Buffer>,
    writable: bool,
    pinned: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, hooks) = (container.py(), hooks()?);
    let expose = |(number, (part, must_be_writable)): (usize, (Buffer, bool))| {
        // The first part is the pickle, which is only read.
        let (writable, pinned) =
            (number > 0 && (writable || must_be_writable), number > 0 && pinned);
        match (pinned, writable) {
            (true, _) => hooks.pin_part.bind(py).call1((part, writable)),
            (false, true) => Bound::new(py, part.writable(py)?).map(Bound::into_any),
            (false, false) => Bound::new(py, part).map(Bound::into_any),
        }
    };
    let parts = parts::read(container)?.into_iter().enumerate().map(expose);
    unpickle(hooks.loads.bind(py), parts.collect::<PyResult<_>>()?)
}

#[pymethods]
impl Store {
    /// Stores anything picklable, copying each array in it once, and returns a ref to it.
    ///
    /// With a `name`, the object also lives until that is deleted or replaced, or for `ttl`
    /// seconds. In a full store, waits `timeout` seconds (None: for ever), then raises StoreFull.
    #[pyo3(signature = (value, *, name=None, ttl=None, timeout=Some(DEFAULT_TIMEOUT_SECONDS)))]
    #[pyo3(text_signature = "(self, value, *, name=None, ttl=None, timeout=10.0)")]
    fn put(
        &self,
        value: &Bound<'_, PyAny>,
        name: Option<&str>,
        ttl: Option<f64>,
        timeout: Option<f64>,
    ) -> PyResult<Ref> {
        let (naming, timeout) = (Naming::new(name, ttl)?, duration("timeout", timeout)?);
        if naming.is_none()
            && !*RECORDS_ORIGINS
            && let Some(object) = self.put_small(value)
        {
            return Ok(object.into());
        }
        self.put_any(value, naming, timeout)
    }

    /// Returns the value of a ref or a name. Arrays in it are read-only views of the store.
    ///
    /// With `writable`, they may be written, and nobody else sees that. A name is awaited for
    /// `timeout` seconds (None: for ever), and then raises KeyError. An object on disk waits as
    /// long for room in memory, or 10 s if `timeout` is 0.
    ///
    /// With `pinned`, large arrays and tensors are in pinned memory if the program uses CUDA.
    #[pyo3(signature = (key, /, *, writable=false, pinned=false, timeout=Some(0.0)))]
    #[pyo3(text_signature = "(self, key, /, *, writable=False, pinned=False, timeout=0.0)")]
    fn get<'py>(
        &self,
        key: &Bound<'py, PyAny>,
        writable: bool,
        pinned: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = key.py();
        let object = match self.read_own(key) {
            Some(object) => object,
            None => self.read_any(key, timeout)?,
        };
        match values::read(py, object, Access::Shared, writable && !pinned)? {
            Value::Plain(value) if pinned => hooks()?.pin_plain.bind(py).call1((value, writable)),
            Value::Plain(value) => Ok(value),
            Value::Container(container) => read_pickled(&container, writable, pinned),
        }
    }

    /// Returns the value of `name`. If there is none, stores what `factory()` returns.
    ///
    /// Of all who ask at once, one runs its factory and the others wait. If it dies or raises,
    /// another takes over. A wait of `timeout` seconds (None: for ever) raises TimeoutError.
    #[pyo3(signature = (name, factory, *, ttl=None, writable=false, timeout=None))]
    fn get_or_put<'py>(
        &self,
        name: &str,
        factory: &Bound<'py, PyAny>,
        ttl: Option<f64>,
        writable: bool,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, session) = (factory.py(), self.session()?);
        Naming::new(Some(name), ttl)?;
        if !factory.is_callable() {
            return Err(PyTypeError::new_err(
                "the factory must be a function that makes the value",
            ));
        }
        let make = || {
            let made =
                self.put(&factory.call0()?, Some(name), ttl, Some(DEFAULT_TIMEOUT_SECONDS))?;
            made.held().cloned()
        };
        let object =
            get_or_put::find_or_make(py, &session, name, duration("timeout", timeout)?, make)?;
        self.get(Bound::new(py, Ref::from(object))?.as_any(), writable, false, Some(0.0))
    }

    /// Returns a draft, whose `array` is built in place. Like `numpy.empty`, it is not zeroed.
    ///
    /// A forked child keeps the bytes as they were at the fork. Its own writes stay private, as for
    /// any array, so it cannot help to fill the draft.
    #[pyo3(signature = (shape, dtype=None, *, timeout=Some(DEFAULT_TIMEOUT_SECONDS)))]
    #[pyo3(text_signature = "(self, shape, dtype=None, *, timeout=10.0)")]
    fn create(
        &self,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Draft> {
        Draft::create(&self.session()?, shape, dtype, duration("timeout", timeout)?)
    }

    /// Removes a name, or raises KeyError. Refs and views of its object stay valid.
    fn delete(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        let session = self.session()?;
        let existed = blocking(py, USUAL_WAIT, |deadline| Names(&session).delete(name, deadline))?;
        if existed { Ok(()) } else { Err(PyKeyError::new_err(name.to_owned())) }
    }

    /// Returns all names, sorted.
    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let session = self.session()?;
        let entries = blocking(py, USUAL_WAIT, |deadline| Names(&session).list(deadline))?;
        Ok(entries.into_iter().map(|entry| entry.name).collect())
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, session) = (name.py(), self.session()?);
        let name = name.cast::<PyString>().ok().and_then(|name| name.to_str().ok());
        let Some(name) = name.filter(|name| ebbtide::internal::check_name(name).is_ok()) else {
            return Ok(false);
        };
        Ok(blocking(py, USUAL_WAIT, |deadline| {
            Names(&session).lookup_until(name, ebbtide::internal::Deadline::now(), deadline)
        })?
        .is_some())
    }

    /// Returns where the store's memory is, and its counts, as a dict.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let session = self.session()?;
        let stats = serde_json::json!(
            blocking(py, USUAL_WAIT, |deadline| Reports(&session).stats(deadline))?
        );
        let dict = PyDict::new(py);
        for (key, value) in stats.as_object().into_iter().flatten() {
            match value {
                serde_json::Value::String(text) => dict.set_item(key, text)?,
                serde_json::Value::Bool(flag) => dict.set_item(key, flag)?,
                number => dict.set_item(key, number.as_u64())?,
            }
        }
        Ok(dict)
    }

    /// Returns all warm memory to the system now.
    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        let session = self.session()?;
        blocking(py, USUAL_WAIT, |deadline| Reports(&session).trim(deadline))
    }

    /// Ends this connection. Refs and views stay valid.
    fn close(&self) {
        self.session_address.store(0, Relaxed);
        let session = self.lock().take();
        session.inspect(sessions::stop_keeping);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }

    /// A new handle to the store that `object` is in.
    #[staticmethod]
    fn _of(object: &Ref) -> PyResult<Self> {
        Ok(Self::new(object.held()?.session().clone()))
    }

    fn _numpy_handler<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        allocator::numpy_handler(py, self.session()?)
    }

    #[getter]
    fn _id(&self) -> PyResult<u64> {
        Ok(self.session()?.store_id())
    }

    #[getter]
    fn _is_usable(&self) -> bool {
        self.session().is_ok_and(|session| session.check_keeper().is_ok())
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        (&hooks()?.rejoin, (sessions::introduce(&self.session()?),)).into_pyobject(py)
    }

    fn __repr__(&self) -> String {
        match self.session() {
            Ok(session) => format!("<ebbtide.Store at {}>", session.address()),
            Err(_) => "<ebbtide.Store, closed>".into(),
        }
    }
}
