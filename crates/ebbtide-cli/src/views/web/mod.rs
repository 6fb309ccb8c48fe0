//! `--http`: a read-only page, and `/metrics`.

mod endpoint;
mod http;
mod snapshot;
mod timeline;

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use ebbtide::internal::{Address, ProcessId, observe, run_detached};
pub(crate) use endpoint::Endpoint;
use http::Response;
use timeline::Timeline;

use super::metrics;
use crate::failure::Failure;
use crate::output::say;
use crate::survey::monitor::{INTERVAL, Monitor, Selection};

/// How soon the port is free again after a job.
const EXIT_POLL: Duration = Duration::from_millis(100);

struct State {
    monitor: Monitor,
    timeline: Timeline,
}

/// For `top`. Returns only if it cannot start.
pub(crate) fn serve_everything(endpoint: &Endpoint) -> Result<(), Failure> {
    serve(&endpoint.bind()?, endpoint, Selection::Everything)
}

/// For `serve`, with which it ends.
pub(crate) fn serve_own_store(endpoint: Endpoint) -> Result<(), Failure> {
    let listener = endpoint.bind()?;
    let work = move || serve(&listener, &endpoint, Selection::Own).map_err(say);
    thread::Builder::new().name("dashboard".into()).spawn(work).map(drop).map_err(cannot_start)
}

/// For `run`, which is about to become the program. Leaves behind a process that ends when the
/// program has, and its store too if that is private.
pub(crate) fn serve_job(endpoint: &Endpoint, store: Address, watcher: &str) -> Result<(), Failure> {
    let (listener, program) = (endpoint.bind()?, ProcessId::current());
    let work = || {
        let _ = rustix::thread::set_name(c"ebbtide-http");
        let (Ok(listener), endpoint, selection) =
            (listener.try_clone(), endpoint.clone(), Selection::One(store.clone(), watcher.into()))
        else {
            return;
        };
        thread::spawn(move || serve(&listener, &endpoint, selection).is_ok());
        while program.is_running()
            || (matches!(store, Address::Private(_)) && observe(&store).is_ok())
        {
            thread::sleep(EXIT_POLL);
        }
    };
    run_detached(&[listener.as_fd()], work).map_err(cannot_start)
}

fn cannot_start(source: io::Error) -> Failure {
    ebbtide::Error::System { action: "start the dashboard", source }.into()
}

fn serve(listener: &TcpListener, endpoint: &Endpoint, selection: Selection) -> Result<(), Failure> {
    let state =
        Mutex::new(State { monitor: Monitor::start(selection)?, timeline: Timeline::default() });
    thread::scope(|threads| {
        let record = || loop {
            let mut state = lock(&state);
            let State { monitor, timeline } = &mut *state;
            monitor.update_stats();
            timeline.record(&monitor.survey);
            drop(state);
            thread::sleep(INTERVAL);
        };
        thread::Builder::new().spawn_scoped(threads, record).map_err(cannot_start)?;
        http::serve(listener, endpoint, &|path| respond(path, &state))
    })
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn respond(path: &str, state: &Mutex<State>) -> Option<Response> {
    let (content_type, body) = match path {
        "/" => ("text/html", include_str!("page.html").into()),
        "/page.css" => ("text/css", include_str!("page.css").into()),
        "/page.js" => ("text/javascript", include_str!("page.js").into()),
        "/dom.js" => ("text/javascript", include_str!("dom.js").into()),
        "/page.json" | "/rescan.json" => {
            let mut state = lock(state);
            if path == "/rescan.json" {
                state.monitor.rescan();
            }
            state.monitor.update_all();
            ("application/json", snapshot::to_json(&state.monitor, &state.timeline).to_string())
        }
        "/metrics" => {
            let monitor = &mut lock(state).monitor;
            monitor.update_census();
            (
                "text/plain; version=0.0.4",
                metrics::exposition(&monitor.survey, monitor.census_age()),
            )
        }
        "/healthz" if lock(state).monitor.is_healthy() => ("text/plain", "ok\n".into()),
        "/healthz" => {
            return Some(Response::refusal("503 Service Unavailable", "A store does not answer."));
        }
        _ => return None,
    };
    Some(Response { status: "200 OK", content_type, body })
}
