//! The meters that time a loader and its workers. `ebbtide_meter` says what each call means.

use std::cell::Cell;
use std::sync::Mutex;

use ebbtide_meter::route::{self, Route};
use ebbtide_meter::{Activity, LoaderLabel, lock_briefly, now, traffic};
use pyo3::prelude::*;
use pyo3::types::{PyIterator, PyList, PyString, PyTuple, PyType};

#[pyfunction]
pub(crate) fn count_carried(nbytes: u64) {
    traffic::count(Route::Store, 1, nbytes);
}

#[pyfunction]
pub(crate) fn count_bypassed(reason: &Bound<'_, PyString>, nbytes: u64) {
    traffic::count(Route::Bypass(route::reason(&reason.to_string_lossy())), 1, nbytes);
}

#[pyfunction]
pub(crate) fn count_afresh() {
    traffic::start_afresh();
}

/// Counts a message for a pipe, of which `enclosed_bytes` are in the pipe itself.
pub(crate) fn count_message(all_bytes: usize, enclosed_bytes: usize, fallback: Option<&str>) {
    let (all_bytes, enclosed_bytes) = (all_bytes as u64, enclosed_bytes as u64);
    match fallback {
        Some(text) => {
            traffic::count(Route::Fallback(route::reason(text)), 1, enclosed_bytes);
            traffic::count(Route::Store, 0, all_bytes - enclosed_bytes);
        }
        None if enclosed_bytes == all_bytes => traffic::count(Route::Small, 1, all_bytes),
        None => traffic::count(Route::Store, 1, all_bytes),
    }
}

thread_local! {
    /// The sample that this thread is working on, and since when.
    static SAMPLE: Cell<Option<(Py<Meter>, i64, u64)>> = const { Cell::new(None) };
}

#[pyfunction]
pub(crate) fn end_sample() {
    if let Some((meter, index, since)) = SAMPLE.take() {
        let time = now() - since;
        meter.get().with(|meter| {
            if meter.is_slow(time) {
                meter.note_slow(index.to_string(), time, 1);
            }
        });
    }
}

/// Turns a loader's index into that of the data set which it is named after.
type Renumber = Option<Py<PyAny>>;

#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Meter(Mutex<ebbtide_meter::Meter>);

impl Meter {
    /// `work` must run no Python code.
    fn with<T: Default>(&self, work: impl FnOnce(&mut ebbtide_meter::Meter) -> T) -> T {
        lock_briefly(&self.0).map(|mut meter| work(&mut meter)).unwrap_or_default()
    }

    fn note_sample(&self, index: &Bound<'_, PyAny>, renumber: &Renumber, time: u64, samples: u64) {
        if self.with(|meter| meter.is_slow(time)) {
            let index = spell(index, renumber);
            self.with(|meter| meter.note_slow(index, time, samples));
        }
    }
}

#[pymethods]
impl Meter {
    #[staticmethod]
    fn for_loader(
        number: u32,
        name: String,
        framework: String,
        rank: u32,
        workers: u32,
        prefetch: u32,
        is_persistent: bool,
    ) -> Option<Self> {
        let rest = LoaderLabel::default();
        let label =
            LoaderLabel { number, name, framework, rank, workers, prefetch, is_persistent, ..rest };
        ebbtide_meter::Meter::for_loader(label).map(Mutex::new).map(Self)
    }

    #[staticmethod]
    fn for_worker(is_forked: bool) -> Option<Self> {
        ebbtide_meter::Meter::for_worker(is_forked).map(Mutex::new).map(Self)
    }

    /// A copy of an iterator has no meter.
    fn __reduce__<'py>(&self, py: Python<'py>) -> (Bound<'py, PyType>, Bound<'py, PyTuple>) {
        (py.None().bind(py).get_type(), PyTuple::empty(py))
    }

    fn begin_pass(&self) {
        self.with(|meter| meter.begin_pass());
    }

    fn claim(&self, pids: Vec<u32>) {
        self.with(|meter| meter.claim(&pids));
    }

    fn begin_wait(&self) {
        SAMPLE.take();
        self.with(|meter| meter.begin_wait());
    }

    fn begin_abandoning(&self) -> bool {
        self.with(|meter| meter.begin_abandoning())
    }

    fn got_iterator(&self) {
        self.with(|meter| meter.end_wait(Activity::Start));
    }

    fn got_batch(&self) {
        end_sample();
        self.with(|meter| meter.end_wait(Activity::Wait));
    }

    fn got_nothing(&self) {
        self.with(|meter| meter.end_wait(Activity::Stop));
    }

    fn begin_load(&self) -> bool {
        self.with(|meter| meter.begin_load())
    }

    fn begin_collate(&self) {
        end_sample();
        self.with(|meter| meter.begin_collate());
    }

    /// With `whole`, the index or the indices of the batch, it is a candidate for the slowest.
    /// Returns whether memory has grown enough to look for the cause.
    #[pyo3(signature = (samples, whole=None, renumber=None))]
    fn end_load(&self, samples: u64, whole: Option<&Bound<'_, PyAny>>, renumber: Renumber) -> bool {
        let (time, is_suspicious) =
            self.with(|meter| (meter.end_load(samples), meter.take_suspicion()));
        if let Some(index) = whole {
            self.note_sample(index, &renumber, time, samples);
        }
        is_suspicious
    }

    fn move_to_collating(&self, nanoseconds: u64) {
        self.with(|meter| meter.move_to_collating(nanoseconds));
    }

    /// `began_at` is from `time.monotonic_ns`.
    fn end_send(&self, began_at: u64) {
        self.with(|meter| meter.end_send(began_at));
    }

    /// Ends this thread's last sample, if it has one.
    fn begin_sample(this: Bound<'_, Self>, index: i64) {
        end_sample();
        SAMPLE.set(Some((this.unbind(), index, now())));
    }

    fn note_suspect(&self, attribute: &str, nbytes: u64) {
        self.with(|meter| meter.note_suspect(attribute, nbytes));
    }

    /// Returns the same as `end_load`.
    fn close(&self) -> bool {
        self.with(|meter| {
            meter.close();
            meter.take_suspicion()
        })
    }
}

/// A list of indices goes by its first.
fn spell(index: &Bound<'_, PyAny>, renumber: &Renumber) -> String {
    let first = index.cast_exact::<PyList>().ok().and_then(|list| list.get_item(0).ok());
    let index = first.as_ref().unwrap_or(index);
    let inner = renumber.as_ref().and_then(|call| call.bind(index.py()).call1((index,)).ok());
    let index = inner.as_ref().unwrap_or(index);
    match index.extract::<i64>() {
        Ok(number) => number.to_string(),
        Err(_) => index.repr().map_or("?".into(), |text| text.to_string_lossy().into()),
    }
}

/// Stands in for a batch's indices. Each sample takes the time until the next index is asked for.
#[pyclass(module = "ebbtide._native")]
pub(crate) struct TimedIndices {
    meter: Py<Meter>,
    indices: Py<PyIterator>,
    renumber: Renumber,
    last: Option<(Py<PyAny>, u64)>,
}

#[pymethods]
impl TimedIndices {
    #[new]
    fn new(meter: Py<Meter>, indices: &Bound<'_, PyList>, renumber: Renumber) -> PyResult<Self> {
        Ok(Self { meter, indices: indices.try_iter()?.unbind(), renumber, last: None })
    }

    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let now = now();
        if let Some((index, since)) = self.last.take() {
            self.meter.get().note_sample(index.bind(py), &self.renumber, now - since, 1);
        }
        let index = self.indices.bind(py).clone().next().transpose()?;
        self.last = index.as_ref().map(|index| (index.clone().unbind(), now));
        Ok(index)
    }
}
