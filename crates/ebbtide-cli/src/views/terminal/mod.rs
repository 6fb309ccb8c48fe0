//! The pages of `top`, live on a full screen.

mod screen;

use std::io;
use std::time::Instant;

use crossterm::event::{KeyCode, KeyModifiers};
use screen::Screen;

use super::text::Page;
use crate::survey::monitor::{INTERVAL, Monitor};

pub(crate) fn watch(monitor: &mut Monitor) -> io::Result<()> {
    const TABS: usize = Page::ALL.len();
    let screen = Screen::take_over()?;
    let (mut tab, mut scroll, mut next_update) = (0, 0, Instant::now() + INTERVAL);
    loop {
        let lines = Page::ALL[tab].lines(&monitor.survey, monitor.census_age());
        let height = screen.size().1.saturating_sub(1).max(1);
        scroll = usize::min(scroll, lines.len().saturating_sub(height));
        screen.draw(&title(tab, lines.len().saturating_sub(scroll + height)), &lines[scroll..])?;
        if let Some(key) = screen.key_until(next_update) {
            match key.code {
                KeyCode::Char('q' | 'Q') => return Ok(()),
                KeyCode::Char('c' | 'd') if key.modifiers == KeyModifiers::CONTROL => return Ok(()),
                KeyCode::Char('r') => monitor.rescan(),
                KeyCode::Tab | KeyCode::Right => (tab, scroll) = ((tab + 1) % TABS, 0),
                KeyCode::BackTab | KeyCode::Left => (tab, scroll) = ((tab + TABS - 1) % TABS, 0),
                KeyCode::Char(digit @ '1'..='3') => {
                    (tab, scroll) = (digit as usize - '1' as usize, 0)
                }
                KeyCode::Up | KeyCode::Char('k') => scroll = scroll.saturating_sub(1),
                KeyCode::Down | KeyCode::Char('j') => scroll += 1,
                KeyCode::PageUp => scroll = scroll.saturating_sub(height),
                KeyCode::PageDown | KeyCode::Char(' ') => scroll += height,
                _ => {}
            }
        }
        let is_due = next_update <= Instant::now();
        match Page::ALL[tab] {
            Page::Memory if is_due => monitor.update_census(),
            Page::Memory => {}
            Page::Processes | Page::Objects => monitor.update_all(),
        }
        if is_due {
            next_update = Instant::now() + INTERVAL;
        }
    }
}

fn title(tab: usize, lines_below: usize) -> String {
    let tabs = Page::ALL.iter().enumerate().map(|(index, page)| match index == tab {
        true => format!("[{} {}]", index + 1, page.name()),
        false => format!(" {} {} ", index + 1, page.name()),
    });
    let more = if lines_below > 0 { format!("  ↓ {lines_below} more") } else { String::new() };
    format!("{}{more}  r rescans, q quits", tabs.collect::<String>())
}
