//! `ebbtide._native`: the store's fast paths, and what the Python package builds on.

mod cache;
mod connect;
mod draft;
mod errors;
mod get_or_put;
mod heap;
mod hooks;
mod items;
mod k8s;
mod memory;
mod messages;
mod meter;
mod naming;
mod parts;
mod pins;
mod refs;
mod reserve;
mod sessions;
mod store;
mod unpickle;
mod values;
mod waiting;

use std::ffi::OsString;

use ebbtide::internal::Launcher;
use pyo3::prelude::*;

/// Runs the `ebbtide` command.
#[pyfunction]
fn main(py: Python<'_>, command_line: Vec<OsString>, launcher: Vec<OsString>) -> u8 {
    py.detach(|| ebbtide_cli::main(command_line, &Launcher(launcher)))
}

#[pymodule(gil_used = false)]
mod _native {
    #[pymodule_export]
    use super::{
        cache::{Cache, copy_part, format_size},
        connect::{connect, parse_size, rejoin, start_store},
        draft::Draft,
        heap::{note_batch, note_unpickling, share_one_arena},
        hooks::set_hooks,
        items::Items,
        k8s::plan_shm,
        main,
        memory::{allocator::set_numpy_handler, buffer::Buffer, source::StorageRanges},
        messages::{
            channel::Channel,
            pipes::{receive, send, take_received_bytes},
            plain::{count_plain_arrays, describe_small_array, small_array},
            receiving::Arrival,
            scope::Scope,
            views::{open_view, refer_to_view},
        },
        meter::{Meter, TimedIndices, count_afresh, count_bypassed, count_carried, end_sample},
        parts::{index_parts, join_parts, measure_parts},
        pins::{Pin, Pinnable},
        refs::{Ref, load_ref, redeem_ref},
        sessions::{derive_job, is_job},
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
