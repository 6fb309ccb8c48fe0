//! One piece of advice.

use std::fmt;

use ebbtide::Size;

use super::kill;
use crate::survey::stores::Survey;
use crate::wording::brief;

const COMMAND_CHARS: usize = 60;

pub(crate) struct Step {
    /// What this frees with no other step.
    pub bytes: u64,
    /// Whether it may free less, for a reason that is out of sight.
    pub is_upper_bound: bool,
    pub command: String,
    /// What else the command does. Safe for a terminal.
    pub effect: String,
}

impl Step {
    /// `None` if there is nothing to run, or to gain.
    pub(super) fn new(bytes: u64, commands: &[String], effect: impl Into<String>) -> Option<Self> {
        let (command, effect) = (commands.join(" && "), effect.into());
        (bytes > 0 && !command.is_empty()).then_some(Self {
            bytes,
            is_upper_bound: false,
            command,
            effect,
        })
    }

    pub(super) fn at_most(self, is_upper_bound: bool) -> Self {
        Self { is_upper_bound, ..self }
    }

    pub(crate) fn gain(&self) -> String {
        format!("{}{}", if self.is_upper_bound { "up to " } else { "" }, Size(self.bytes))
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:>10}  {}  # {}", self.gain(), self.command, self.effect)
    }
}

/// Those of `pids` that there is a point in ending. This process soon lets go by itself.
pub(super) fn holders(pids: &[u32]) -> Vec<u32> {
    kill::living(pids.iter().copied().filter(|pid| *pid != std::process::id()))
}

/// Names the job that `pids` are of, by the first of them.
pub(super) fn job_of(survey: &Survey, pids: &[u32]) -> String {
    let first = pids.iter().find_map(|pid| survey.census.process(*pid));
    let name = first.map_or_else(|| "a new process".into(), |first| brief(first, COMMAND_CHARS));
    match pids.len() {
        ..=1 => name,
        count => format!("{name} and {} more", count - 1),
    }
}
