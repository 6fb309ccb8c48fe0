//! A survey as lines that are safe for a terminal.

pub(super) mod listed;
mod memory;
mod pages;

pub(super) use memory::{Row, blind_spots, every_row};
pub(crate) use pages::Page;

use crate::survey::Survey;
use crate::survey::advice::{Advice, Step, largest_holders};
use crate::survey::tools::readings;

/// All that `explain` says.
pub(crate) fn explanation(survey: &Survey) -> Vec<String> {
    let mut lines = memory::table(survey);
    let mut section = |title: &str, body: Vec<String>| {
        if !body.is_empty() {
            lines.extend([String::new(), title.into()]);
            lines.extend(body.into_iter().map(|line| format!("  {line}")));
        }
    };
    section("Not seen", blind_spots(&survey.census));
    let readings = readings(&survey.census).into_iter();
    section("Why other tools show what they do", readings.map(|line| line.to_string()).collect());
    let Advice { steps, left_out } = largest_holders(survey);
    let more = (left_out > 0).then(|| format!("and {left_out} smaller"));
    let advice = steps.iter().map(Step::to_string).chain(more);
    section("To get memory back (nothing has been run)", advice.collect());
    lines
}
