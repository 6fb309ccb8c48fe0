//! The one container for a value's parts, in an object, a message or a run of bytes.
//!
//! It is a count; an offset, a length and a flag for each part; and then their bytes. What the parts
//! mean is the Python package's business.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ebbtide::internal::{Contents, Layout, RawDraft, Session, Writer};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::damaged;
use crate::memory::buffer::Buffer;
use crate::memory::source::Source;
use crate::reserve::reserve;

const WORD: usize = 8;
const ENTRY_WORDS: usize = 3;

#[derive(Clone)]
pub(crate) struct Entry {
    /// From the start of the container.
    pub range: Range<usize>,
    /// Its reader must be able to write it, since a tensor has no read-only flag.
    pub must_be_writable: bool,
}

pub(crate) struct Index {
    pub entries: Vec<Entry>,
    pub bytes: usize,
}

impl Index {
    /// Places each part where copying it is fast, for a container that starts an object's data.
    pub(crate) fn for_object(sources: &[&Source<'_, '_>]) -> Self {
        let start = Layout::new(Contents::Pickle, 0).data.start;
        Self::new(sources.iter().map(|source| describe(source)), |earliest, address, len| {
            Layout::fast_offset(start + earliest, address, len) - start
        })
    }

    /// Depends on the parts' lengths alone. Each starts at a multiple of `alignment`.
    pub(crate) fn aligned(sources: &[&Source<'_, '_>], alignment: usize) -> Self {
        Self::of_lengths(sources.iter().map(|source| describe(source)), alignment)
    }

    pub(crate) fn of_lengths(
        parts: impl ExactSizeIterator<Item = (*const u8, usize, bool)>,
        alignment: usize,
    ) -> Self {
        Self::new(parts, |earliest, _, _| earliest.next_multiple_of(alignment))
    }

    fn new(
        parts: impl ExactSizeIterator<Item = (*const u8, usize, bool)>,
        place: impl Fn(usize, *const u8, usize) -> usize,
    ) -> Self {
        let mut end = WORD * (1 + ENTRY_WORDS * parts.len());
        let entries = parts.map(|(address, len, must_be_writable)| {
            let offset = place(end, address, len);
            // Far beyond any store, which then refuses it.
            end = offset.saturating_add(len).min(usize::MAX / 4);
            Entry { range: offset..offset.saturating_add(len), must_be_writable }
        });
        Self { entries: entries.collect(), bytes: end }
    }

    /// `container` has [`Self::bytes`]. Parts beyond `sources` are left as they are.
    pub(crate) fn write(
        &self,
        py: Python<'_>,
        container: &mut [u8],
        sources: &[&Source<'_, '_>],
    ) -> PyResult<()> {
        let entries = self.entries.iter();
        let entries =
            entries.flat_map(|e| [e.range.start, e.range.len(), e.must_be_writable.into()]);
        for (to, word) in
            container.chunks_exact_mut(WORD).zip([self.entries.len()].into_iter().chain(entries))
        {
            to.copy_from_slice(&word.to_le_bytes());
        }
        for (source, entry) in sources.iter().zip(&self.entries) {
            source.copy_to(py, &mut container[entry.range.clone()], self.bytes)?;
        }
        Ok(())
    }
}

fn describe(source: &Source<'_, '_>) -> (*const u8, usize, bool) {
    (source.address(), source.len(), matches!(source, Source::Storage(_)))
}

/// A new object that is a container of `sources`.
pub(crate) fn write_object(
    py: Python<'_>,
    session: &Arc<Session>,
    sources: &[&Source<'_, '_>],
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let index = Index::for_object(sources);
    let layout = Layout::new(Contents::Pickle, index.bytes);
    let mut draft = reserve(py, session, &layout, Writer::Call, timeout)?;
    index.write(py, draft.data_mut(), sources)?;
    Ok(draft)
}

pub(crate) fn with_sources<T>(
    parts: &[Bound<'_, PyAny>],
    work: impl FnOnce(&[&Source<'_, '_>]) -> PyResult<T>,
) -> PyResult<T> {
    let sources = parts.iter().map(Source::of).collect::<PyResult<Vec<_>>>()?;
    work(&sources.iter().collect::<Vec<_>>())
}

fn read_index(container: &Buffer) -> PyResult<Vec<Entry>> {
    let word = |number: usize| {
        let bytes = container.read_word(number.checked_mul(WORD)?)?;
        Some(usize::from_le_bytes(bytes))
    };
    let entry = |number: usize| {
        let [start, len, flag] = [1, 2, 3].map(|field| word(number * ENTRY_WORDS + field));
        Some(Entry { range: start?..start?.checked_add(len?)?, must_be_writable: flag? != 0 })
    };
    let entries = word(0).and_then(|count| (0..count).map(entry).collect());
    entries.ok_or_else(|| damaged("the object's list of parts"))
}

/// Each part, read-only, and whether its reader must be able to write it.
pub(crate) fn read(container: &Bound<'_, Buffer>) -> PyResult<Vec<(Buffer, bool)>> {
    let part = |entry: Entry| Ok((Buffer::part(container, entry.range)?, entry.must_be_writable));
    read_index(container.get())?.into_iter().map(part).collect()
}

/// For a container that is copied between machines as a plain run of bytes.
const RUN_ALIGNMENT: usize = 64;

/// The size of the run that [`join_parts`] would give.
#[pyfunction]
pub(crate) fn measure_parts(parts: Vec<Bound<'_, PyAny>>) -> PyResult<usize> {
    with_sources(&parts, |sources| Ok(Index::aligned(sources, RUN_ALIGNMENT).bytes))
}

/// Writes the run into `run`, which has the size that [`measure_parts`] gave.
pub(crate) fn write_run(
    py: Python<'_>,
    parts: &[Bound<'_, PyAny>],
    run: &mut [u8],
) -> PyResult<()> {
    with_sources(parts, |sources| match Index::aligned(sources, RUN_ALIGNMENT) {
        index if index.bytes == run.len() => index.write(py, run, sources),
        _ => Err(crate::memory::arrays::changed_meanwhile()),
    })
}

#[pyfunction]
pub(crate) fn join_parts<'py>(
    py: Python<'py>,
    parts: Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, measure_parts(parts.clone())?, |run| write_run(py, &parts, run))
}

/// The start, end and flag of each part of a run.
#[pyfunction]
pub(crate) fn index_parts(run: &Bound<'_, PyAny>) -> PyResult<Vec<(usize, usize, bool)>> {
    let entries = read_index(&Buffer::of_export(run)?)?.into_iter();
    Ok(entries.map(|entry| (entry.range.start, entry.range.end, entry.must_be_writable)).collect())
}
