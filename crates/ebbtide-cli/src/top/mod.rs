//! `top`: `explain`, live, with each store's processes and objects.

mod json;
mod terminal;
mod views;

use std::io::{self, IsTerminal, Write};
use std::time::Instant;

pub(crate) use json::stores_to_json;
use terminal::{Key, Terminal};
use views::View;

use crate::dashboard::{self, Endpoint};
use crate::monitor::{INTERVAL, Monitor, Scope};
use crate::report::print_json;
use crate::{Failure, explain};

pub(crate) fn top(json: bool, http: Option<Endpoint>) -> Result<(), Failure> {
    if let Some(endpoint) = http {
        return dashboard::serve_everything(&endpoint);
    }
    let mut monitor = Monitor::start(Scope::Everything)?;
    monitor.inspect();
    if json {
        let mut report = explain::to_json(&monitor.survey);
        report["stores"] = stores_to_json(&monitor.survey);
        return print_json(&report);
    }
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        let pages = View::ALL.map(|view| view.lines(&monitor.survey).join("\n"));
        return Ok(writeln!(io::stdout(), "{}", pages.join("\n\n"))?);
    }
    Ok(watch(&mut monitor, &mut Terminal::take_over()?)?)
}

fn watch(monitor: &mut Monitor, terminal: &mut Terminal) -> io::Result<()> {
    let (mut tab, mut scroll, mut next_update) = (0, 0, Instant::now() + INTERVAL);
    loop {
        let lines = View::ALL[tab].lines(&monitor.survey);
        let height = terminal.height().saturating_sub(1).max(1);
        scroll = usize::min(scroll, lines.len().saturating_sub(height));
        terminal.draw(&title(tab, monitor), lines.iter().skip(scroll).take(height))?;
        for key in terminal.keys_until(next_update)? {
            match key {
                Key::Quit => return Ok(()),
                Key::Next => (tab, scroll) = ((tab + 1) % View::ALL.len(), 0),
                Key::Previous => (tab, scroll) = ((tab + View::ALL.len() - 1) % View::ALL.len(), 0),
                Key::Number(number) if (1..=View::ALL.len()).contains(&number) => {
                    (tab, scroll) = (number - 1, 0);
                }
                Key::Number(_) => {}
                Key::Lines(count) => scroll = scroll.saturating_add_signed(count),
                Key::Pages(count) => scroll = scroll.saturating_add_signed(count * height as isize),
            }
        }
        let is_due = next_update <= Instant::now();
        if is_due {
            next_update = Instant::now() + INTERVAL;
        }
        match View::ALL[tab] {
            View::Memory if is_due => monitor.look(),
            View::Memory => {}
            View::Processes | View::Objects => monitor.inspect(),
        }
    }
}

fn title(tab: usize, monitor: &Monitor) -> String {
    let tabs = View::ALL.iter().enumerate().map(|(index, view)| match index == tab {
        true => format!("[{} {}]", index + 1, view.name()),
        false => format!(" {} {} ", index + 1, view.name()),
    });
    let (tabs, age) = (tabs.collect::<String>(), monitor.census_age().as_secs());
    format!("{tabs}  arrows move, q quits  scanned {age}s ago")
}
