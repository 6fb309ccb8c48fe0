//! `serve`.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use ebbtide::Config;
use ebbtide::internal::Server;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::Failure;

pub(crate) fn serve(socket: &Path, config: Config) -> Result<(), Failure> {
    let stop = stop_on_signals()
        .map_err(|source| ebbtide::Error::System { action: "catch signals", source })?;
    let server = Server::bind(socket, config)?;
    crate::say(format_args!("serving at {}", socket.display()));
    Ok(server.serve_until(stop.as_fd())?)
}

fn stop_on_signals() -> io::Result<UnixStream> {
    let (stop, trigger) = UnixStream::pair()?;
    for signal in [SIGINT, SIGTERM] {
        signal_hook::low_level::pipe::register(signal, trigger.try_clone()?)?;
    }
    // A closed terminal is no reason to lose what is stored.
    signal_hook::flag::register(SIGHUP, Arc::new(AtomicBool::new(false)))?;
    Ok(stop)
}
