//! A survey as lines that are safe for a terminal.

mod memory;
mod pages;

pub(super) use memory::{Row, blind_spots, every_row};
pub(crate) use pages::Page;

use crate::survey::Survey;
use crate::survey::advice::largest_holders;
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
    let advice = largest_holders(survey).into_iter();
    section("To get memory back (nothing has been run)", advice.map(|a| a.to_string()).collect());
    lines
}
