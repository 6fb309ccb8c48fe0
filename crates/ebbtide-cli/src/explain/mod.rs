//! `explain`: where this machine's memory is, and how to get it back.

mod advice;
mod json;
mod rows;
mod tools;

use std::io::{self, Write};

pub(crate) use advice::largest_holders;
pub(crate) use json::to_json;
pub(crate) use rows::{Row, blind_spots, every_row, table};
pub(crate) use tools::readings;

use crate::Failure;
use crate::report::print_json;
use crate::survey::Survey;

pub(crate) fn explain(json: bool) -> Result<(), Failure> {
    let survey = Survey::take()?;
    if json {
        return print_json(&to_json(&survey));
    }
    let mut lines = table(&survey);
    let mut section = |title: &str, body: Vec<String>| {
        if !body.is_empty() {
            lines.extend([String::new(), title.into()]);
            lines.extend(body.into_iter().map(|line| format!("  {line}")));
        }
    };
    section("Not seen", blind_spots(&survey.census));
    let readings = readings(&survey.census).into_iter();
    section("Why other tools show what they do", readings.map(|line| line.to_string()).collect());
    let advice = largest_holders(&survey).into_iter();
    section("To get memory back (nothing has been run)", advice.map(|a| a.to_string()).collect());
    Ok(writeln!(io::stdout(), "{}", lines.join("\n"))?)
}
