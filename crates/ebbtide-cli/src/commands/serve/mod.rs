//! `serve`.

mod config;
mod reload;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use clap::Args;
use ebbtide::Size;
use ebbtide::internal::{Node, NodeConfig, SERVER_LOG, SOCKET_VARIABLE, Server};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;

use super::cautions;
use super::options::Settings;
use crate::failure::Failure;
use crate::views::web;

#[derive(Args)]
pub(crate) struct Options {
    /// Where to listen [default: EBBTIDE_SOCKET]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
    /// Serve the tenants of a TOML file, which SIGHUP reads again, and SIGUSR1 even if objects are lost
    #[arg(long, value_name = "FILE", conflicts_with_all = ["socket", "Settings"])]
    config: Option<PathBuf>,
    /// Only check the file, and say what reloading it would do to a running server
    #[arg(long, requires = "config", conflicts_with_all = ["socket", "Settings"])]
    check: bool,
    /// Serve a dashboard and /metrics, at a port on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDR", conflicts_with = "check")]
    http: Option<web::Endpoint>,
}

pub(crate) fn serve(options: &Options) -> Result<(), Failure> {
    options.http.clone().map(web::serve_own_store).transpose()?;
    let inherited = std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty());
    match (&options.config, options.socket.clone().or(inherited.map(PathBuf::from))) {
        (Some(file), _) if options.check => check(file),
        (Some(file), _) => serve_tenants(file),
        (None, Some(socket)) => serve_one(&socket, &options.settings),
        (None, None) => Err(Failure::BadInput(format!(
            "serve where? Pass --socket PATH or --config FILE, or set {SOCKET_VARIABLE}."
        ))),
    }
}

fn serve_one(socket: &Path, settings: &Settings) -> Result<(), Failure> {
    let stop = stop_on_signals().map_err(cannot_catch_signals)?;
    let server = Server::bind(socket, settings.config())?;
    tracing::info!(target: SERVER_LOG, "serving at {}", socket.display());
    log_cautions(&settings.cautions());
    tell_service_manager();
    Ok(server.serve_until(stop.as_fd())?)
}

fn serve_tenants(file: &Path) -> Result<(), Failure> {
    let mut signals =
        Signals::new([SIGHUP, SIGUSR1, SIGINT, SIGTERM]).map_err(cannot_catch_signals)?;
    let (plan, cautions) = config::read(file)?;
    let mut node = Node::start(&plan)?;
    for tenant in &plan.tenants {
        tracing::info!(target: SERVER_LOG, "serving at {} for tenant {}", tenant.socket.display(), tenant.name);
    }
    log_cautions(&cautions);
    tell_service_manager();
    for signal in signals.forever().take_while(|signal| [SIGHUP, SIGUSR1].contains(signal)) {
        match reload(&mut node, file, signal == SIGUSR1) {
            Ok(plan) => {
                tracing::info!(target: SERVER_LOG, "reloaded {}: {}", file.display(), summary(&plan))
            }
            Err(why) => {
                tracing::error!(target: SERVER_LOG, "not reloaded, so nothing has changed: {why}")
            }
        }
    }
    Ok(())
}

fn reload(node: &mut Node, file: &Path, may_lose_objects: bool) -> Result<NodeConfig, Failure> {
    let (next, cautions) = config::read(file)?;
    node.running().check_change(&next)?;
    if !may_lose_objects {
        reload::refuse(&reload::losses(node.running(), &next))?;
    }
    node.apply(&next)?;
    log_cautions(&cautions);
    Ok(next)
}

fn check(file: &Path) -> Result<(), Failure> {
    let (plan, notes) = config::read(file)?;
    cautions::print(&notes);
    let mut out = io::stdout();
    writeln!(out, "{} is valid: {}", file.display(), summary(&plan))?;
    let running = match reload::find_running(&plan) {
        Ok(Some(running)) => running,
        Ok(None) => return Ok(()),
        Err(why) => return Ok(writeln!(out, "What a reload would do is unknown: {why}")?),
    };
    running.check_change(&plan)?;
    let losses = reload::losses(&running, &plan);
    let mut changes = reload::changes(&running, &plan, &losses);
    changes.extend(changes.is_empty().then(|| "change nothing".into()));
    changes.iter().try_for_each(|change| writeln!(out, "A reload would {change}."))?;
    reload::refuse(&losses)
}

fn log_cautions(cautions: &[String]) {
    cautions.iter().for_each(|caution| tracing::warn!(target: SERVER_LOG, "{caution}"));
}

fn summary(plan: &NodeConfig) -> String {
    let describe = |tenant: &ebbtide::internal::TenantConfig| {
        let (reserve, limit) = (Size(tenant.quota.reserve_bytes), Size(tenant.quota.limit_bytes));
        format!("{} ({reserve} to {limit}), ", tenant.name)
    };
    let tenants: String = plan.tenants.iter().map(describe).collect();
    format!("{tenants}sharing {} of {}", Size(plan.pool_bytes()), Size(plan.limit_bytes))
}

fn cannot_catch_signals(source: io::Error) -> ebbtide::Error {
    ebbtide::Error::System { action: "catch signals", source }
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

/// Lets systemd start what depends on the store, now that its sockets exist.
fn tell_service_manager() {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return };
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(&socket),
    };
    let _ = address.and_then(|address| UnixDatagram::unbound()?.send_to_addr(b"READY=1", &address));
}
