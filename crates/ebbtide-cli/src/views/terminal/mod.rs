//! The pages of `top`, live on a full screen.

mod screen;

use std::io;
use std::time::Instant;

use screen::{Key, Terminal};

use super::text::Page;
use crate::survey::monitor::{INTERVAL, Monitor};

pub(crate) fn watch(monitor: &mut Monitor) -> io::Result<()> {
    let mut terminal = Terminal::take_over()?;
    let (mut tab, mut scroll, mut next_update) = (0, 0, Instant::now() + INTERVAL);
    loop {
        let lines = Page::ALL[tab].lines(&monitor.survey);
        let height = terminal.height().saturating_sub(1).max(1);
        scroll = usize::min(scroll, lines.len().saturating_sub(height));
        terminal.draw(&title(tab, monitor), lines.iter().skip(scroll).take(height))?;
        for key in terminal.keys_until(next_update)? {
            match key {
                Key::Quit => return Ok(()),
                Key::Next => (tab, scroll) = ((tab + 1) % Page::ALL.len(), 0),
                Key::Previous => (tab, scroll) = ((tab + Page::ALL.len() - 1) % Page::ALL.len(), 0),
                Key::Number(number) if (1..=Page::ALL.len()).contains(&number) => {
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
        match Page::ALL[tab] {
            Page::Memory if is_due => monitor.look(),
            Page::Memory => {}
            Page::Processes | Page::Objects => monitor.inspect(),
        }
    }
}

fn title(tab: usize, monitor: &Monitor) -> String {
    let tabs = Page::ALL.iter().enumerate().map(|(index, view)| match index == tab {
        true => format!("[{} {}]", index + 1, view.name()),
        false => format!(" {} {} ", index + 1, view.name()),
    });
    let (tabs, age) = (tabs.collect::<String>(), monitor.census_age().as_secs());
    format!("{tabs}  arrows move, q quits  scanned {age}s ago")
}
