//! `ebbtide._native`: the store's fast paths, and what the Python package builds on.

mod allocator;
mod arrays;
mod buffer;
mod builtins;
mod calls;
mod channel;
mod draft;
#[cfg(target_env = "gnu")]
mod heap;
mod items;
mod k8s;
mod making;
mod origin;
mod pins;
mod refs;
mod scope;
mod sessions;
mod source;
mod store;
mod values;

use std::ffi::OsString;

use ebbtide::internal::Launcher;
use pyo3::prelude::*;

/// Runs the `ebbtide` command.
#[pyfunction]
fn main(py: Python<'_>, command_line: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    py.detach(|| ebbtide_cli::main(command_line, &Launcher(launcher)))
}

/// Other C libraries have no thresholds to fit.
#[cfg(not(target_env = "gnu"))]
mod heap {
    #[pyo3::pyfunction]
    pub(crate) fn note_batch(_batch_bytes: u64) {}

    #[pyo3::pyfunction]
    pub(crate) fn share_one_arena() {}
}

#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::{
        allocator::{numpy_handler, set_numpy_handler},
        buffer::Buffer,
        builtins::is_built_in,
        channel::Channel,
        draft::Draft,
        heap::{note_batch, share_one_arena},
        items::Items,
        k8s::plan_shm,
        main,
        pins::{Pin, Pinnable, parse_size},
        refs::{Ref, load_ref, redeem_ref},
        scope::{Scope, receive, receive_plain},
        sessions::{connect, derive_job, is_job, rejoin},
        store::Store,
    };

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        ebbtide::init_logging();
        Ok(())
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
