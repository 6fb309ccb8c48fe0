//! `k8s`.

mod check;
mod files;
mod overlays;
mod patch;

use std::io::{self, Write};
use std::path::PathBuf;

use clap::{Args, Subcommand};
use ebbtide_k8s::{Rule, SizeLimit};

use crate::failure::Failure;

const MAX_CONTAINER_NAME_BYTES: usize = 63;

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Add a memory-backed /dev/shm where it is missing, and print the result
    Patch {
        #[command(flatten)]
        inputs: Inputs,
        #[command(flatten)]
        overrides: Overrides,
        /// Rewrite the files
        #[arg(long, conflicts_with = "diff")]
        in_place: bool,
        /// Print only the changes, as a unified diff
        #[arg(long)]
        diff: bool,
    },
    /// Report a missing or mistaken /dev/shm, and exit with 1 if there is one
    Check {
        #[command(flatten)]
        inputs: Inputs,
        #[command(flatten)]
        choice: Choice,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Print an admission policy that does to new pods what `patch` does
    Policy {
        #[command(flatten)]
        overrides: Overrides,
        /// v1 for Kubernetes 1.36 and later, v1beta1 for 1.34 and 1.35
        #[arg(long, value_name = "VERSION", default_value = "v1", value_parser = ["v1", "v1beta1"])]
        api_version: String,
    },
}

#[derive(Args)]
pub(crate) struct Inputs {
    /// YAML or JSON files, directories of them, or - for standard input [default: -]
    #[arg(value_name = "FILE|DIR|-")]
    paths: Vec<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Choice {
    /// Only this container, even an init or infrastructure one; may be repeated
    #[arg(long = "container", value_name = "NAME", value_parser = container_name)]
    containers: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Overrides {
    #[command(flatten)]
    choice: Choice,
    /// The size of a new volume, such as 8Gi [default: the pod's memory limit]
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    size_limit: Option<SizeLimit>,
}

impl Overrides {
    fn rule(self) -> Rule {
        Rule { containers: self.choice.containers, size_limit: self.size_limit }
    }
}

fn container_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-';
    if text.len() > MAX_CONTAINER_NAME_BYTES {
        return Err("a container's name has at most 63 characters");
    }
    if text.is_empty() || !text.chars().all(is_allowed) {
        return Err("a container's name has only letters, digits and `-`. Give one per option");
    }
    Ok(text.into())
}

pub(crate) fn execute(command: Command) -> Result<(), Failure> {
    match command {
        Command::Patch { inputs, overrides, in_place, diff } => {
            let output = match (in_place, diff) {
                (true, _) => patch::Output::InPlace,
                (_, true) => patch::Output::Diff,
                _ => patch::Output::Whole,
            };
            patch::patch(&inputs.paths, &overrides.rule(), output)
        }
        Command::Check { inputs, choice, json } => {
            check::check(&inputs.paths, &Overrides { choice, size_limit: None }.rule(), json)
        }
        Command::Policy { overrides, api_version } => {
            let policy = ebbtide_k8s::policy(&overrides.rule(), &api_version);
            Ok(io::stdout().write_all(policy.as_bytes())?)
        }
    }
}
