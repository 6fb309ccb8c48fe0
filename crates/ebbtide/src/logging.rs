//! Writing `tracing`'s events where `EBBTIDE_LOG` says.
//!
//! `tracing-subscriber` takes locks, which a `fork` can leave locked for ever. This takes none,
//! keeps no descriptor, and writes each line by one call.

use std::ffi::OsStr;
use std::fmt::{self, Write as _};
use std::fs::File;
use std::io::Write as _;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Metadata, Subscriber, span};

const VARIABLE: &str = "EBBTIDE_LOG";
/// Within what a pipe takes whole.
const MAX_MESSAGE_BYTES: usize = 3_000;
/// The target of a server's events. They are shown from `info` up by default, and others from `warn`.
pub const SERVER_LOG: &str = "ebbtide::keeper";

/// Sends this process's [`tracing`] events to standard error or a file, as `EBBTIDE_LOG` says:
/// `LEVEL`, `LEVEL:FILE`, or an absolute `FILE` alone for `info`.
///
/// It does nothing if the process has a subscriber already. Forked children go on logging.
pub fn init_logging() {
    let chosen = Log::chosen();
    let log = chosen.clone().flatten().unwrap_or_default();
    let unwritable = log.file.as_deref().and_then(|path| open(path).err());
    let file = log.file.filter(|_| unwritable.is_none());
    if tracing::subscriber::set_global_default(Log { file, ..log }).is_err() {
        return;
    }
    if chosen == Some(None) {
        tracing::warn!("{VARIABLE} must be off, error, warn, info, debug or trace, or LEVEL:FILE");
    }
    if let Some(error) = unwritable {
        tracing::error!("cannot write the file that {VARIABLE} names: {error}");
    }
}

/// Whether the user has asked for a log there, so that a private keeper should keep it open.
pub(crate) fn wants_standard_error() -> bool {
    Log::chosen()
        .flatten()
        .is_some_and(|log| log.file.is_none() && log.level != Some(LevelFilter::OFF))
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Log {
    level: Option<LevelFilter>,
    file: Option<PathBuf>,
}

impl Log {
    /// `None` if the variable is not set, and `Some(None)` if it makes no sense.
    fn chosen() -> Option<Option<Self>> {
        let text = std::env::var_os(VARIABLE).filter(|text| !text.is_empty())?;
        Some(Self::parse(text.as_bytes().trim_ascii()))
    }

    fn parse(text: &[u8]) -> Option<Self> {
        let mut parts = text.splitn(2, |byte| *byte == b':');
        let (level, file) = match text.starts_with(b"/") {
            true => (LevelFilter::INFO, Some(text)),
            false => (str::from_utf8(parts.next()?).ok()?.parse().ok()?, parts.next()),
        };
        let file = file.map(|path| std::path::absolute(OsStr::from_bytes(path))).transpose();
        Some(Self { level: Some(level), file: file.ok()? })
    }

    /// A log that nobody reads must not stop a keeper, so a line that would block is dropped.
    fn write(&self, line: &[u8]) -> bool {
        if let Some(path) = &self.file {
            return open(path).and_then(|mut file| file.write_all(line)).is_ok();
        }
        let stderr = rustix::stdio::stderr();
        let mut polled = [PollFd::new(&stderr, PollFlags::OUT)];
        poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents() == PollFlags::OUT
            && rustix::io::write(stderr, line).is_ok()
    }
}

fn open(path: &Path) -> std::io::Result<File> {
    File::options().append(true).create(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let is_server = metadata.target().starts_with(SERVER_LOG);
        let usual = if is_server { LevelFilter::INFO } else { LevelFilter::WARN };
        metadata.is_event() && *metadata.level() <= self.level.unwrap_or(usual)
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        self.level.or(Some(LevelFilter::INFO))
    }

    fn event(&self, event: &Event<'_>) {
        static DROPPED: AtomicU64 = AtomicU64::new(0);
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let time = humantime::format_rfc3339_millis(SystemTime::now());
        let mut line =
            format!("{time} {} ebbtide[{}]: ", event.metadata().level(), std::process::id());
        for c in message.chars() {
            if line.len() > MAX_MESSAGE_BYTES {
                line.push_str("...");
                break;
            }
            // Users' text must not act on a terminal, nor forge a line.
            match c {
                '"' | '\'' | '\\' => line.push(c),
                _ => line.extend(c.escape_debug()),
            }
        }
        let dropped = DROPPED.swap(0, Relaxed);
        if dropped > 0 {
            let _ = write!(line, " ({dropped} earlier lines could not be written)");
        }
        if !self.write((line + "\n").as_bytes()) {
            DROPPED.fetch_add(dropped + 1, Relaxed);
        }
    }

    // No span is ever enabled.
    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }
    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
