//! A full-screen terminal, which is put back as it was however `top` ends.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;

/// The alternate screen, no cursor, and no wrapping: the terminal itself cuts long lines, and
/// it alone knows how wide each character is.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";
const DEFAULT_HEIGHT: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Key {
    Quit,
    Next,
    Previous,
    Number(usize),
    Lines(isize),
    Pages(isize),
}

pub(super) struct Terminal {
    original: Termios,
    signals: SignalDelivery<UnixStream, SignalOnly>,
}

impl Terminal {
    pub(super) fn take_over() -> io::Result<Self> {
        let (read, write) = UnixStream::pair()?;
        let caught = [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH];
        let signals = SignalDelivery::with_pipe(read, write, SignalOnly, caught)?;
        let terminal = Self { original: termios::tcgetattr(io::stdin())?, signals };
        let mut raw = terminal.original.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        send(ENTER)?;
        Ok(terminal)
    }

    pub(super) fn height(&self) -> usize {
        let rows = termios::tcgetwinsize(io::stdout()).map_or(0, |size| size.ws_row.into());
        if rows == 0 { DEFAULT_HEIGHT } else { rows }
    }

    pub(super) fn draw<'a>(
        &self,
        title: &str,
        lines: impl Iterator<Item = &'a String>,
    ) -> io::Result<()> {
        let body: String = lines.map(|line| format!("\r\n{line}\x1b[K")).collect();
        send(&format!("\x1b[H\x1b[7m{title}\x1b[0m\x1b[K{body}\x1b[J"))
    }

    /// Returns early, and perhaps with nothing, after any key or a change of size.
    pub(super) fn keys_until(&mut self, deadline: Instant) -> io::Result<Vec<Key>> {
        let timeout = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        let stdin = io::stdin();
        let mut sources = [
            PollFd::new(&stdin, PollFlags::IN),
            PollFd::new(self.signals.get_read(), PollFlags::IN),
        ];
        match rustix::event::poll(&mut sources, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        let has_input = !sources[0].revents().is_empty();
        if self.signals.pending().any(|signal| signal != SIGWINCH) {
            return Ok(vec![Key::Quit]);
        }
        let mut typed = [0; 256];
        Ok(match has_input.then(|| rustix::io::read(&stdin, &mut typed)) {
            None | Some(Err(Errno::INTR | Errno::AGAIN)) => Vec::new(),
            // The terminal has gone.
            Some(Ok(0) | Err(_)) => vec![Key::Quit],
            Some(Ok(count)) => keys(&typed[..count]),
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        let _ = send(LEAVE);
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.original);
    }
}

fn send(text: &str) -> io::Result<()> {
    io::stdout().write_all(text.as_bytes()).and_then(|()| io::stdout().flush())
}

fn keys(mut typed: &[u8]) -> Vec<Key> {
    let mut keys = Vec::new();
    while !typed.is_empty() {
        // An escape sequence runs up to a letter or a tilde.
        let length = match typed {
            [0x1b, b'[' | b'O', rest @ ..] => {
                rest.iter().position(|byte| *byte >= b'@').map_or(typed.len(), |end| end + 3)
            }
            _ => 1,
        };
        let key;
        (key, typed) = typed.split_at(length);
        keys.extend(match key {
            b"q" | b"Q" | b"\x03" | b"\x04" => Some(Key::Quit),
            b"\t" | [0x1b, _, b'C'] => Some(Key::Next),
            [0x1b, _, b'D' | b'Z'] => Some(Key::Previous),
            b"k" | [0x1b, _, b'A'] => Some(Key::Lines(-1)),
            b"j" | [0x1b, _, b'B'] => Some(Key::Lines(1)),
            b"\x1b[5~" => Some(Key::Pages(-1)),
            b" " | b"\x1b[6~" => Some(Key::Pages(1)),
            [digit @ b'1'..=b'9'] => Some(Key::Number(usize::from(digit - b'0'))),
            _ => None,
        });
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_digits_of_an_escape_sequence_are_not_keys() {
        let typed = b"\x1b[1;5Q2\x1b[6~\x1bOA\x1b[3";
        assert_eq!(keys(typed), [Key::Number(2), Key::Pages(1), Key::Lines(-1)]);
    }
}
