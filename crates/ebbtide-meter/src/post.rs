//! What a process sends to the watcher, in one datagram each.

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Deserialize, Serialize};

use crate::route::Route;
use crate::sheet::Sheet;
use crate::usage::now;

/// Names the watcher's socket.
const RUN_VARIABLE: &str = "EBBTIDE_RUN";
/// Set if the watcher wants spans.
pub const TRACE_VARIABLE: &str = "EBBTIDE_TRACE";
/// The kernel queues as few as ten datagrams, so a busy watcher is waited for.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long one that outlasted that is not waited for.
const IMPATIENCE_NANOS: u64 = 60_000_000_000;

static IMPATIENT_UNTIL: AtomicU64 = AtomicU64::new(0);

/// As JSON.
#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Comes with the sheet's descriptor.
    Sheet(Label),
    /// One of the sender's loaders has started workers.
    Workers(Claim),
}

/// That workers belong to a loader.
#[derive(Serialize, Deserialize)]
pub struct Claim {
    /// Its number.
    pub loader: u32,
    /// When the pass that started them began.
    pub began_at: u64,
    /// As the sender knows them.
    pub pids: Vec<u32>,
}

/// What a sheet is about.
#[derive(Serialize, Deserialize)]
pub enum Label {
    /// The payload that took one route.
    Route(Route),
    /// The loop that reads a loader.
    Loader(LoaderLabel),
    /// A worker, with its pid as its parent knows it.
    Worker(u32),
}

/// What a loader is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LoaderLabel {
    /// Among those of its process.
    pub number: u32,
    /// Its data set, and the line that reads it.
    pub name: String,
    /// `torch`, `torchdata`, `torchdata.nodes` or `grain`.
    pub framework: String,
    /// Zero in a job that has none.
    pub rank: u32,
    /// Processes, of which it may have none.
    pub workers: u32,
    /// How many batches it may have ready or under way.
    pub prefetch: u32,
    /// Whether its workers last from one pass to the next.
    pub is_persistent: bool,
    /// What its affinity and its cgroups' quotas allow.
    pub cores: f64,
    /// Equal for processes with the same affinity.
    pub core_set: u64,
}

/// `None` outside `ebbtide run`, and if the watcher cannot be reached.
pub(crate) fn new_sheet(label: Label) -> Option<Sheet> {
    std::env::var_os(RUN_VARIABLE)?;
    let (sheet, file) = Sheet::create().ok()?;
    send(&Message::Sheet(label), &[file.as_fd()]).ok().map(|()| sheet)
}

pub(crate) fn send(message: &Message, files: &[BorrowedFd<'_>]) -> io::Result<()> {
    let name = std::env::var_os(RUN_VARIABLE).ok_or(io::ErrorKind::NotFound)?;
    let socket = UnixDatagram::unbound()?;
    socket.set_write_timeout(Some(PATIENCE))?;
    socket.set_nonblocking(now() < IMPATIENT_UNTIL.load(Relaxed))?;
    socket.connect_addr(&SocketAddr::from_abstract_name(name.as_bytes())?)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !files.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(files));
    }
    let text = serde_json::to_vec(message)?;
    let sent = rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(&socket, &[IoSlice::new(&text)], &mut control, SendFlags::NOSIGNAL)
    });
    if sent == Err(rustix::io::Errno::AGAIN) {
        IMPATIENT_UNTIL.store(now() + IMPATIENCE_NANOS, Relaxed);
    }
    Ok(sent.map(drop)?)
}
