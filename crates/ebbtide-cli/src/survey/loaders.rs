//! The loaders of the jobs under `ebbtide run`, as each job's watcher tells of them.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::time::Duration;

use ebbtide_memory::internal::read_text;
use serde::{Deserialize, Serialize};

/// The answer is a JSON list of `LiveLoader`.
pub(crate) const QUESTION: &str = "loaders?";
pub(crate) const MOST_ANSWER_BYTES: usize = 128 << 10;
/// What a live wait share covers.
pub(crate) const RECENT: Duration = Duration::from_secs(10);
/// Follows the name of the job's private store.
pub(crate) const WATCHER_SUFFIX: &str = "-run";
const ANSWER_WITHIN: Duration = Duration::from_millis(500);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LiveLoader {
    pub name: String,
    pub rank: u32,
    pub pid: u32,
    pub workers: u32,
    pub batches: u64,
    pub wait_seconds: f64,
    pub loop_seconds: f64,
    /// Of late. `None` if the program has not been reading it.
    pub wait_share: Option<f64>,
}

#[derive(Default)]
pub(crate) struct Loaders {
    pub known: Vec<LiveLoader>,
    /// How many jobs did not answer.
    pub silent_jobs: usize,
}

impl Loaders {
    /// Of the job that has this watcher, or else of all in this network namespace.
    pub(crate) fn ask(watcher: Option<&str>) -> Self {
        let names = watcher.map_or_else(watchers, |name| vec![name.into()]);
        let asked: Vec<_> = names.iter().map(|name| question(name)).collect();
        let (began, mut loaders) = (std::time::Instant::now(), Self::default());
        for socket in asked {
            match socket.and_then(|socket| answer(&socket, began.elapsed())) {
                Ok(known) => loaders.known.extend(known),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => loaders.silent_jobs += 1,
                Err(_has_ended) => {}
            }
        }
        loaders.known.sort_by_key(|loader| (loader.name.clone(), loader.rank, loader.pid));
        loaders
    }

    pub(crate) fn omission(&self) -> Option<String> {
        let jobs = crate::wording::counted(self.silent_jobs, "job", "jobs");
        (self.silent_jobs > 0)
            .then(|| format!("The loaders of {jobs} are unknown: no answer came."))
    }
}

fn watchers() -> Vec<String> {
    let table = read_text(Path::new("/proc/self/net/unix")).unwrap_or_default();
    let names = table.lines().filter_map(|row| row.rsplit(' ').next()?.strip_prefix('@'));
    let is_watcher = |name: &&str| name.starts_with("ebbtide-") && name.ends_with(WATCHER_SUFFIX);
    names.filter(is_watcher).map(String::from).collect()
}

fn question(watcher: &str) -> io::Result<UnixDatagram> {
    let socket = UnixDatagram::unbound()?;
    // Which also has the kernel give it a name, for the answer.
    rustix::net::sockopt::set_socket_passcred(&socket, true)?;
    socket.set_nonblocking(true)?;
    socket.connect_addr(&SocketAddr::from_abstract_name(watcher)?)?;
    socket.send(QUESTION.as_bytes())?;
    socket.set_nonblocking(false).map(|()| socket)
}

fn answer(socket: &UnixDatagram, waited: Duration) -> io::Result<Vec<LiveLoader>> {
    socket.set_read_timeout(Some(
        ANSWER_WITHIN.saturating_sub(waited).max(Duration::from_micros(1)),
    ))?;
    let mut text = vec![0; MOST_ANSWER_BYTES];
    let len = socket.recv(&mut text)?;
    Ok(serde_json::from_slice(&text[..len])?)
}
