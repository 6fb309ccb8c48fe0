//! The name that a call is to give its object.

use std::time::Duration;

use ebbtide::internal::{Names, check_name};
use pyo3::prelude::*;

use crate::errors::{OrRaise, invalid_input};
use crate::waiting::{attempt, duration};

/// Checked before anything is stored.
pub(crate) struct Naming<'a>(&'a str, Option<Duration>);

impl<'a> Naming<'a> {
    #[inline]
    pub(crate) fn new(name: Option<&'a str>, ttl: Option<f64>) -> PyResult<Option<Self>> {
        match name {
            Some(name) => check_name(name)
                .or_raise()
                .and_then(|()| Ok(Some(Self(name, duration("ttl", ttl)?)))),
            None if ttl.is_some() => Err(invalid_input("a ttl needs a name to expire")),
            None => Ok(None),
        }
    }

    pub(crate) fn apply(
        &self,
        py: Python<'_>,
        object: &ebbtide::Ref,
        timeout: Option<Duration>,
    ) -> PyResult<ebbtide::Result<()>> {
        attempt(py, timeout, |deadline| {
            Names(object.session()).set(self.0, object, self.1, deadline)
        })
    }
}
