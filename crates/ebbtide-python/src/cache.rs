//! The store's side of `ebbtide.cached`: entries that are containers of parts.

use ebbtide::internal::{Admitted, Cache as Inner, Key, Layout, Note, ProcessId};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::memory::buffer::{Access, Buffer};
use crate::parts::{self, Index};
use crate::store::Store;
use crate::waiting::{NO_WAIT, blocking};

const PART_ALIGNMENT: usize = 64;

#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Cache(Inner);

fn key_of(digest: [u8; 16]) -> Key {
    let (halves, _) = digest.as_chunks();
    [0, 1].map(|half| u64::from_le_bytes(halves[half]))
}

#[pymethods]
impl Cache {
    #[new]
    fn new(
        py: Python<'_>,
        store: &Store,
        key: [u8; 16],
        is_named: bool,
        root_pid: Option<u32>,
        limit_bytes: Option<u64>,
    ) -> PyResult<Self> {
        let (session, root) = (store.session()?, root_pid.map(ProcessId::of));
        blocking(py, NO_WAIT, |deadline| {
            Inner::open(&session, key, is_named, root, limit_bytes, deadline).map(Self)
        })
    }

    /// A handle of its own, which outlasts the caller's `close`.
    #[getter]
    fn store(&self) -> Store {
        Store::new(self.0.session().clone())
    }

    #[getter]
    fn has_keeper(&self) -> bool {
        self.0.session().check_keeper().is_ok()
    }

    /// An entry's parts, read-only and in place.
    fn get(&self, py: Python<'_>, digest: [u8; 16]) -> PyResult<Option<Vec<Buffer>>> {
        if self.0.is_look_due() {
            let _optional = py.detach(|| self.0.look_at_headroom());
        }
        let Some((chunk, entry)) = self.0.get(key_of(digest)).or_raise()? else { return Ok(None) };
        let container = Bound::new(py, Buffer::of_object(chunk, Access::Shared, entry))?;
        Ok(Some(parts::read(&container)?.into_iter().map(|(part, _)| part).collect()))
    }

    /// Returns `false` if there is no room.
    fn put(
        &self,
        py: Python<'_>,
        digest: [u8; 16],
        parts: Vec<Bound<'_, PyAny>>,
    ) -> PyResult<bool> {
        parts::with_sources(&parts, |sources| {
            let mut index = Index::aligned(sources, PART_ALIGNMENT);
            let (key, mut len) = (key_of(digest), index.bytes);
            if len >= Inner::PLACED_FROM_BYTES {
                // Room for wherever the parts are placed, so that like entries fill a chunk exactly.
                let shifts = sources.iter().map(|source| Layout::most_shift_bytes(source.len()));
                len += shifts.sum::<usize>();
                index = Index::for_object(sources);
                len = len.max(index.bytes);
            }
            match blocking(py, NO_WAIT, |deadline| self.0.admit(key, len, deadline))? {
                Admitted::Draft(mut draft) => {
                    index.write(py, draft.data_mut(), sources)?;
                    draft.finish();
                }
                Admitted::Already => {}
                Admitted::NoRoom => {
                    self.0.add_note(Note::WasFull);
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    /// True once, in one process, after an entry has found no room.
    fn take_turn_to_tell(&self) -> bool {
        self.0.has_note(Note::WasFull)
            && !self.0.has_note(Note::WasTold)
            && self.0.add_note(Note::WasTold)
    }

    /// True once, in one process.
    fn note_skipping(&self) -> bool {
        self.0.add_note(Note::WasSkipped)
    }

    /// Hits, misses, entries and bytes.
    fn info(&self, py: Python<'_>) -> PyResult<(u64, u64, u64, u64)> {
        let size = blocking(py, NO_WAIT, |deadline| self.0.size(deadline))?;
        let (hits, misses) = self.0.lookups().or_raise()?;
        Ok((hits, misses, size.entries, size.bytes))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        blocking(py, NO_WAIT, |deadline| self.0.clear(deadline))
    }

    /// Gives back what it holds, if its keeper has died.
    fn wind_down(&self, py: Python<'_>) {
        py.detach(|| self.0.wind_down());
    }
}

/// A writable copy on the heap, which keeps nothing of the store.
#[pyfunction]
pub(crate) fn copy_part(py: Python<'_>, part: &Buffer) -> PyResult<Buffer> {
    Buffer::copy(py, part.bytes())
}

#[pyfunction]
pub(crate) fn format_size(bytes: u64) -> String {
    ebbtide::Size(bytes).to_string()
}
