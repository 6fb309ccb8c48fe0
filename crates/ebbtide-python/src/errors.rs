//! The store's errors, as Python's exceptions.

use ebbtide::{Error, Full, Holder, HolderKind};
use pyo3::call::PyCallArgs;
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::prelude::*;

use crate::hooks::hooks;

/// `class` is the name of one of the package's exceptions.
#[cold]
pub(crate) fn exception(class: &str, message: impl Into<String>) -> PyErr {
    construct(class, (message.into(),))
}

fn construct(class: &str, arguments: impl for<'py> PyCallArgs<'py>) -> PyErr {
    Python::attach(|py| {
        let made = hooks().and_then(|hooks| hooks.errors.bind(py).call_method1(class, arguments));
        made.map_or_else(|failure| failure, PyErr::from_value)
    })
}

fn store_full(full: Full) -> PyErr {
    let (message, (limit, size)) = (full.to_string(), full.limit.name_and_size());
    let holders: Vec<_> = full.holders.into_iter().map(holder_fields).collect();
    construct("StoreFull", (message, limit, size, full.wanted_bytes, full.room_bytes, holders))
}

/// Those of the package's `Holder`.
fn holder_fields(holder: Holder) -> (&'static str, Option<u32>, Option<String>, u64, u64) {
    let (kind, pid, label) = match holder.kind {
        HolderKind::Process { pid, label } => ("process", Some(pid), Some(label)),
        HolderKind::InTransit => ("in_transit", None, None),
        HolderKind::Stored => ("stored", None, None),
    };
    (kind, pid, label, holder.bytes, holder.objects)
}

pub(crate) fn invalid_input(message: impl Into<String>) -> PyErr {
    exception("InvalidInput", message)
}

pub(crate) fn damaged(what: &str) -> PyErr {
    exception("ProtocolError", format!("{what} is damaged"))
}

/// Whether it is one of the package's own, as opposed to an interrupt or a program's mistake.
pub(crate) fn is_ours(py: Python<'_>, error: &PyErr) -> bool {
    let base = hooks().and_then(|hooks| hooks.errors.getattr(py, "Error"));
    base.is_ok_and(|base| error.is_instance(py, base.bind(py)))
}

#[cold]
pub(crate) fn to_python(error: Error) -> PyErr {
    let class = match error {
        Error::StoreFull(full) => return store_full(*full),
        Error::ObjectGone(_) => "ObjectGone",
        Error::StoreGone(_) => "StoreGone",
        Error::AccessDenied(_) => "AccessDenied",
        Error::Protocol(_) => "ProtocolError",
        Error::InvalidInput(_) => "InvalidInput",
        Error::Interrupted => return PyKeyboardInterrupt::new_err(()),
        _ => "Error",
    };
    exception(class, error.to_string())
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for ebbtide::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}
