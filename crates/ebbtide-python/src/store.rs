//! `Store`.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use ebbtide::internal::{Address, RawDraft, Session};
use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString, PyTuple};

use crate::allocator;
use crate::buffer::{Access, Buffer};
use crate::calls::{DEFAULT_TIMEOUT_SECONDS, NO_WAIT, OrRaise, blocking, duration, errors};
use crate::draft::Draft;
use crate::making;
use crate::refs::Ref;
use crate::sessions;
use crate::values::{self, Value};

/// A connection to a store, from `ebbtide.connect()`. Threads and child processes may share it.
#[pyclass(module = "ebbtide", frozen, weakref)]
pub(crate) struct Store {
    /// `None` once closed.
    session: Mutex<Option<Arc<Session>>>,
}

/// The name to give an object, checked before anything is stored.
pub(crate) struct Naming<'a>(Option<&'a str>, Option<Duration>);

impl<'a> Naming<'a> {
    #[inline]
    pub(crate) fn new(name: Option<&'a str>, ttl: Option<f64>) -> PyResult<Self> {
        match name {
            Some(name) => ebbtide::internal::check_name(name).or_raise()?,
            None if ttl.is_some() => {
                return Err(errors::InvalidInput::new_err("a ttl needs a name to expire"));
            }
            None => {}
        }
        Ok(Self(name, duration("ttl", ttl)?))
    }

    #[inline]
    pub(crate) fn apply(&self, py: Python<'_>, object: ebbtide::Ref) -> PyResult<Ref> {
        if let Self(Some(name), ttl) = *self {
            blocking(py, NO_WAIT, |deadline| {
                object.session().set_name(name, &object, ttl, deadline)
            })?;
        }
        Ok(object.into())
    }
}

impl Store {
    pub(crate) fn new(session: Arc<Session>) -> Self {
        Self { session: Mutex::new(Some(session)) }
    }

    #[inline(always)]
    pub(crate) fn session(&self) -> PyResult<Arc<Session>> {
        let session = self.session.lock().unwrap_or_else(PoisonError::into_inner).clone();
        session
            .ok_or_else(|| errors::StoreGone::new_err("this Store has been closed. Connect again."))
    }
}

fn missing(session: &Session, name: &str) -> PyErr {
    match session.address() {
        Address::Path(_) => PyKeyError::new_err(name.to_owned()),
        _ => errors::MissingName::new_err(name.to_owned()),
    }
}

fn write_pickled(
    session: &Arc<Session>,
    value: &Bound<'_, PyAny>,
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let py = value.py();
    let target = (Store::new(session.clone()), timeout.as_ref().map(Duration::as_secs_f64));
    let (parts, refs): (Vec<Bound<'_, PyAny>>, Vec<Bound<'_, Ref>>) =
        values::packing(py)?.pack.bind(py).call1((value, target))?.extract()?;
    let children = refs.iter().map(|child| child.get().held()).collect::<PyResult<Vec<_>>>()?;
    let draft = values::write_parts(py, session, &parts, timeout)?;
    if !children.is_empty() {
        blocking(py, NO_WAIT, |deadline| draft.nest(&children, deadline))?;
    }
    Ok(draft)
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
        let (session, naming, timeout) =
            (self.session()?, Naming::new(name, ttl)?, duration("timeout", timeout)?);
        let py = value.py();
        let plain = values::with_plain(value, |contents, source| {
            allocator::send_loan(&session, source, contents).map_or_else(
                || {
                    values::write_plain(py, &session, contents, source, timeout)?
                        .into_ref()
                        .or_raise()
                },
                Ok,
            )
        });
        let pickled = || write_pickled(&session, value, timeout)?.into_ref().or_raise();
        naming.apply(py, plain.unwrap_or_else(pickled)?)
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
        let (py, session) = (key.py(), self.session()?);
        let read = |object: &ebbtide::Ref| {
            if let Some(object) = session.try_read(object).or_raise()? {
                return Ok(object);
            }
            let timeout =
                timeout.map(|given| if given == 0.0 { DEFAULT_TIMEOUT_SECONDS } else { given });
            blocking(py, duration("timeout", timeout)?, |deadline| {
                session.read_within(object, deadline)
            })
        };
        let object = if let Ok(object) = key.cast_exact::<Ref>() {
            read(object.get().held()?)
        } else if let Ok(name) = key.cast::<PyString>() {
            let name = name.to_str()?;
            let found = blocking(py, duration("timeout", timeout)?, |deadline| {
                session.lookup(name, deadline)
            })?;
            read(&found.ok_or_else(|| missing(&session, name))?)
        } else {
            return Err(PyTypeError::new_err(format!(
                "get() takes a Ref or a name, not {}",
                key.get_type().name()?
            )));
        };
        if pinned {
            return crate::pins::read(py, object?, writable);
        }
        match values::read(py, object?, Access::Shared, writable)? {
            Value::Plain(value) => Ok(value),
            Value::Parts(parts) => values::packing(py)?.unpack.bind(py).call1((parts, writable)),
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
        let object = making::find_or_make(py, &session, name, duration("timeout", timeout)?, make)?;
        self.get(Bound::new(py, Ref::from(object))?.as_any(), writable, false, Some(0.0))
    }

    /// Some of an object's bytes, as `Buffer.origin` described them.
    fn _read(&self, py: Python<'_>, object: &Ref, start: usize, len: usize) -> PyResult<Buffer> {
        let (session, object) = (self.session()?, object.held()?);
        let timeout = Some(Duration::from_secs_f64(DEFAULT_TIMEOUT_SECONDS));
        let object = blocking(py, timeout, |deadline| session.read_within(object, deadline))?;
        let all = 0..object.bytes().len();
        let whole = Bound::new(py, Buffer::of_object(object, Access::Shared, all))?;
        Buffer::part(&whole, start..start.saturating_add(len))
    }

    /// Returns a draft, whose `array` is built in place. Like `numpy.empty`, it is not zeroed.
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
        let existed = blocking(py, NO_WAIT, |deadline| session.delete(name, deadline))?;
        if existed { Ok(()) } else { Err(PyKeyError::new_err(name.to_owned())) }
    }

    /// Returns all names, sorted.
    fn names(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        let session = self.session()?;
        let entries = blocking(py, NO_WAIT, |deadline| session.names(deadline))?;
        Ok(entries.into_iter().map(|entry| entry.name).collect())
    }

    fn __contains__(&self, name: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, session) = (name.py(), self.session()?);
        let name = name.cast::<PyString>().ok().and_then(|name| name.to_str().ok());
        let Some(name) = name.filter(|name| ebbtide::internal::check_name(name).is_ok()) else {
            return Ok(false);
        };
        Ok(blocking(py, NO_WAIT, |deadline| session.lookup(name, deadline))?.is_some())
    }

    /// Returns where the store's memory is, and its counts, as a dict.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let session = self.session()?;
        let stats = serde_json::json!(blocking(py, NO_WAIT, |deadline| session.stats(deadline))?);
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
        blocking(py, NO_WAIT, |deadline| session.trim(deadline))
    }

    /// Ends this connection. Refs and views stay valid.
    fn close(&self) {
        let session = self.session.lock().unwrap_or_else(PoisonError::into_inner).take();
        session.inspect(sessions::stop_lending);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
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
        let rejoin = py.import("ebbtide._native")?.getattr("rejoin")?;
        (rejoin, (sessions::lend(&self.session()?),)).into_pyobject(py)
    }

    fn __repr__(&self) -> String {
        match self.session() {
            Ok(session) => format!("<ebbtide.Store at {}>", session.address()),
            Err(_) => "<ebbtide.Store, closed>".into(),
        }
    }
}
