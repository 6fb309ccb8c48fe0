//! A full-screen terminal, which is put back as it was however `top` ends.

use std::borrow::Cow;
use std::io::{self, Write};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use crossterm::event::{self, Event, KeyCode, KeyEvent};
use crossterm::style::{Print, Stylize};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// For a terminal that reports no size.
const DEFAULT_COLUMNS_AND_ROWS: (u16, u16) = (80, 24);

pub(super) struct Screen {
    events: Receiver<Event>,
}

impl Screen {
    pub(super) fn take_over() -> io::Result<Self> {
        let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
        let (typed, events) = mpsc::channel();
        let (screen, signalled) = (Self { events }, typed.clone());
        terminal::enable_raw_mode()?;
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        let quit = || Event::Key(KeyEvent::from(KeyCode::Char('q')));
        thread::Builder::new()
            .spawn(move || signals.forever().try_for_each(|_| signalled.send(quit())))?;
        // On a thread, because the read never returns from a terminal that has hung up.
        thread::Builder::new()
            .spawn(move || while typed.send(event::read().unwrap_or_else(|_| quit())).is_ok() {})?;
        Ok(screen)
    }

    /// Columns and rows.
    pub(super) fn size(&self) -> (usize, usize) {
        let size = terminal::window_size().ok().map(|size| (size.columns, size.rows));
        let (columns, rows) =
            size.filter(|size| size.0 > 0 && size.1 > 0).unwrap_or(DEFAULT_COLUMNS_AND_ROWS);
        (columns.into(), rows.into())
    }

    pub(super) fn draw(&self, title: &str, lines: &[String]) -> io::Result<()> {
        let ((columns, _), mut frame) = (self.size(), Vec::new());
        // Clearing after a line that fills its row would erase the last letter.
        let clear = Clear(ClearType::CurrentLine);
        queue!(
            frame,
            cursor::MoveTo(0, 0),
            clear,
            Print(fitted(title, columns).as_ref().reverse())
        )?;
        for row in 0..self.size().1.saturating_sub(1) {
            let line = lines.get(row).map_or("", String::as_str);
            queue!(frame, Print("\r\n"), clear, Print(fitted(line, columns)))?;
        }
        io::stdout().write_all(&frame).and_then(|()| io::stdout().flush())
    }

    /// Returns early, and perhaps with nothing, after any key or a change of size.
    pub(super) fn key_until(&self, deadline: Instant) -> Option<KeyEvent> {
        match self.events.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Event::Key(key)) => Some(key),
            _ => None,
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

/// `line`, with a mark where it has to be cut.
fn fitted(line: &str, columns: usize) -> Cow<'_, str> {
    if line.width() <= columns {
        return line.into();
    }
    let mut width = 0;
    let fits = |letter: &char| {
        width += letter.width().unwrap_or(0);
        width < columns
    };
    line.chars().take_while(fits).chain(['…']).collect()
}
