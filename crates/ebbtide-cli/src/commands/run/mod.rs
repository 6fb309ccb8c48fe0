//! `run`: start the store, set the environment, and become the program.
//!
//! With no process in between, the program has the terminal, the signals and the exit status
//! exactly as if it had been started directly.

mod diagnosis;
mod filling;
mod ledger;
mod mailbox;
mod observer;
mod oom;
mod report;
mod shm;
mod stock_ray;
mod store_watch;
mod summary;
mod trace;
mod watcher;

use std::ffi::OsString;
use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Args;
use ebbtide::internal::{
    Address, DEFAULT_TIMEOUT, Deadline, JOB_VARIABLE, Job, Launcher, RUN_VARIABLE, SOCKET_VARIABLE,
    excerpt, open_session, report_attachment,
};
use ebbtide_meter::TRACE_VARIABLE;
use observer::Outputs;
use stock_ray::RAY_VARIABLE;
use watcher::Orders;

use super::cautions;
use super::options::Settings;
use crate::failure::Failure;
use crate::preload;
use crate::survey::loaders::WATCHER_SUFFIX;
use crate::survey::promptly;
use crate::views::web::{self, Endpoint};
use crate::wording::echoed;

/// The pid of the program, whose Python lets the watcher finish before it exits.
const PROGRAM_VARIABLE: &str = "EBBTIDE_PROGRAM";
const PIN_VARIABLE: &str = "EBBTIDE_PIN";
const PIN_LIMIT_VARIABLE: &str = "EBBTIDE_PIN_LIMIT";

#[derive(Args)]
pub(crate) struct Options {
    #[command(flatten)]
    settings: Settings,
    /// Serve a dashboard and /metrics, at a port on loopback or at HOST:PORT
    #[arg(long, value_name = "ADDR")]
    http: Option<Endpoint>,
    /// End with what was carried, how long each loader was waited for, and what to change
    #[arg(long)]
    summary: bool,
    /// Write the summary as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Write a timeline of the loaders and their workers, for Perfetto
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Pin a loader's batches for CUDA in place, with no copy (unverified on a GPU)
    #[arg(long)]
    pin: bool,
    /// Have the Ray nodes that the job starts return their object stores' idle memory
    #[arg(long)]
    ray: bool,
    /// Give the job a /dev/shm that has no size limit of its own
    #[arg(long)]
    shm: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

impl Options {
    fn open_outputs(&self) -> Result<Outputs, Failure> {
        if self.report.is_some() && self.report == self.trace {
            return Err(Failure::BadInput("--report and --trace need a file each".into()));
        }
        let create = |path: &Path| {
            let refusal = |error| format!("cannot write {}: {error}", echoed(path));
            File::create(path).map_err(|error| Failure::BadInput(refusal(error)))
        };
        let [report, trace] = [&self.report, &self.trace].map(|path| path.as_deref().map(create));
        let (report, trace) = (report.transpose()?, trace.transpose()?);
        Ok(Outputs { wants_summary: self.summary, report, trace })
    }
}

pub(super) fn run(options: &Options, launcher: &Launcher) -> Result<(), Failure> {
    let (program, arguments) =
        options.command.split_first().ok_or(Failure::BadInput("no command given".into()))?;
    let pin_limit = std::env::var_os(PIN_LIMIT_VARIABLE).filter(|text| !text.is_empty());
    if let Some(text) = pin_limit.filter(|_| options.pin) {
        let limit = text.to_string_lossy().parse::<ebbtide::Size>();
        limit.map_err(|error| Failure::BadInput(format!("{PIN_LIMIT_VARIABLE}: {error}")))?;
    }
    let job = Job::new(options.settings.config())?;
    match Job::chosen_address() {
        Some(address) if options.settings.are_for_the_store(options.ray) => {
            return Err(Failure::BadInput(format!(
                "--limit, --retain and --spill-dir are for a private store, but {SOCKET_VARIABLE} \
                 names the one at {}. Unset it, or drop the flags.",
                excerpt(address)
            )));
        }
        Some(address) => expect_no_refusal(&address, &job)?,
        None => drop(job.connect(launcher, Deadline::after(DEFAULT_TIMEOUT))?),
    }
    cautions::print(&options.settings.cautions());
    let name = job.address().to_string().replace('@', "") + WATCHER_SUFFIX;
    if let Some(endpoint) = &options.http {
        web::serve_job(endpoint, Job::chosen_address().unwrap_or_else(|| job.address()), &name)?;
    }
    let outputs = options.open_outputs()?;
    let has_files = outputs.files().next().is_some();
    let (has_shm, needs_python) = (options.shm, !options.shm && !options.ray);
    let needs_raylet = options.ray;
    let orders = Orders { name: &name, job: &job, outputs, has_shm, needs_python, needs_raylet };
    let watching = watcher::watch(&orders);
    // Otherwise it is a courtesy, and no reason to hold the program back.
    if let Err(source) = watching
        && has_files
    {
        return Err(ebbtide::Error::System { action: "start the job's watcher", source }.into());
    }
    let mut command = Command::new(program);
    command.args(arguments).env(JOB_VARIABLE, job.to_string()).env(RUN_VARIABLE, &name);
    command.env(PROGRAM_VARIABLE, std::process::id().to_string());
    if options.trace.is_some() {
        command.env(TRACE_VARIABLE, "1");
    } else {
        command.env_remove(TRACE_VARIABLE);
    }
    if options.pin {
        command.env(PIN_VARIABLE, "1");
    } else {
        command.env_remove(PIN_VARIABLE);
    }
    if options.ray {
        preload::inject(&mut command)?;
        let fixed_ms = options.settings.retain().fixed_ms();
        command.env(RAY_VARIABLE, fixed_ms.map_or("adaptive".into(), |ms| ms.to_string()));
    }
    if options.shm {
        shm::provide(&mut command, options.summary)?;
    }
    let source = command.exec();
    report_attachment(name.as_bytes());
    Err(Failure::Exec { program: program.clone(), source })
}

/// A store that is absent or slow leaves the program to fall back. One that refuses this user
/// has limits that a fallback would escape.
fn expect_no_refusal(address: &Address, job: &Job) -> Result<(), Failure> {
    match promptly(|deadline| open_session(address, job.clone(), deadline)) {
        Err(refusal @ ebbtide::Error::AccessDenied(_)) => Err(Failure::Refused(refusal)),
        _ => Ok(()),
    }
}
