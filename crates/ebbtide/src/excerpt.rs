//! Quoting a user's input in a message.

use std::fmt::Display;

/// Of each end, in characters as `{:?}` spells them.
const END_WIDTH: usize = 100;

/// `input` if it fits a line, and otherwise its two ends around an ellipsis. Every message that
/// repeats what a user gave goes through this, since that may be megabytes.
pub fn excerpt(input: impl Display) -> String {
    let text = input.to_string();
    let head = fitting_bytes(text.chars());
    let tail = text.len() - fitting_bytes(text.chars().rev());
    if tail <= head { text } else { format!("{}…{}", &text[..head], &text[tail..]) }
}

fn fitting_bytes(letters: impl Iterator<Item = char>) -> usize {
    let mut width = 0;
    let fits = |letter: &char| {
        width += letter.escape_debug().len();
        width <= END_WIDTH
    };
    letters.take_while(fits).map(char::len_utf8).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_passes_a_line_is_cut() {
        let line = "é".repeat(2 * END_WIDTH);
        assert_eq!(excerpt(&line), line);
        for filler in ["x", "é", "\u{1b}", "\n"] {
            let cut = excerpt(format!("start{}end", filler.repeat(1_000_000)));
            assert!(cut.starts_with("start") && cut.contains('…') && cut.ends_with("end"));
            assert!(format!("{cut:?}").chars().count() <= 2 * END_WIDTH + 3);
        }
    }
}
