//! A file's text, its encoding and its lines.

/// A larger file is refused.
pub const MAX_FILE_BYTES: usize = 64 << 20;

/// Why a file cannot be read, or cannot be edited safely.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct Refusal {
    /// From 1.
    pub line: usize,
    /// What is wrong there.
    pub problem: String,
}

#[derive(Clone, Copy)]
enum Encoding {
    Utf8,
    /// What PowerShell's `>` writes, and kubectl reads.
    Utf16 {
        is_big_endian: bool,
    },
}

/// A file of manifests.
pub struct Source {
    /// With its byte-order mark, if it has one.
    pub(super) text: String,
    /// Whether it is a patch to other manifests, and so need not be whole.
    pub is_overlay: bool,
    encoding: Encoding,
    line_starts: Vec<u32>,
}

impl Source {
    /// Takes UTF-8, or UTF-16 with a byte-order mark.
    pub fn decode(bytes: Vec<u8>) -> Result<Self, Refusal> {
        let encoding = match bytes[..] {
            [0xff, 0xfe, ..] => Encoding::Utf16 { is_big_endian: false },
            [0xfe, 0xff, ..] => Encoding::Utf16 { is_big_endian: true },
            _ => Encoding::Utf8,
        };
        if bytes.len() > MAX_FILE_BYTES {
            let line = 1 + bytes.iter().take(MAX_FILE_BYTES).filter(|byte| **byte == b'\n').count();
            let problem = format!("the input passes the limit of {} MiB", MAX_FILE_BYTES >> 20);
            return Err(Refusal { line, problem });
        }
        let (text, is_whole) = match encoding {
            Encoding::Utf8 => match String::from_utf8(bytes) {
                Ok(text) => (text, true),
                Err(error) => {
                    let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                    (String::from_utf8_lossy(valid).into_owned(), false)
                }
            },
            Encoding::Utf16 { is_big_endian } => {
                let read = if is_big_endian { u16::from_be_bytes } else { u16::from_le_bytes };
                let units = bytes.as_chunks().0.iter().map(|pair| read(*pair));
                let text: String = char::decode_utf16(units).map_while(Result::ok).collect();
                let is_whole = 2 * text.encode_utf16().count() == bytes.len();
                (text, is_whole)
            }
        };
        let source = Self::new(text, encoding);
        // The parser would take a NUL for the end of the input.
        match source.text.find('\0').or((!is_whole).then_some(source.text.len())) {
            Some(at) => Err(source.refusal(at, "this is not UTF-8 text. Save the file as UTF-8")),
            None => Ok(source),
        }
    }

    pub(super) fn of(text: String) -> Self {
        Self::new(text, Encoding::Utf8)
    }

    fn new(text: String, encoding: Encoding) -> Self {
        let bytes = text.as_bytes();
        let ends_line = |at: &usize| match bytes[*at] {
            b'\r' => bytes.get(at + 1) != Some(&b'\n'),
            byte => byte == b'\n',
        };
        let after_breaks =
            (0..bytes.len()).filter(ends_line).map_while(|at| u32::try_from(at + 1).ok());
        let line_starts = [0].into_iter().chain(after_breaks).collect();
        Self { text, is_overlay: false, encoding, line_starts }
    }

    pub(super) fn encode(&self, text: String) -> Vec<u8> {
        match self.encoding {
            Encoding::Utf8 => text.into_bytes(),
            Encoding::Utf16 { is_big_endian } => {
                let write = if is_big_endian { u16::to_be_bytes } else { u16::to_le_bytes };
                text.encode_utf16().flat_map(write).collect()
            }
        }
    }

    /// Counts from 1.
    pub(super) fn line_number(&self, at: usize) -> usize {
        self.line_starts.partition_point(|start| *start as usize <= at)
    }

    pub(super) fn line_start(&self, at: usize) -> usize {
        self.line_starts[self.line_number(at) - 1] as usize
    }

    pub(super) fn next_line_start(&self, at: usize) -> Option<usize> {
        self.line_starts.get(self.line_number(at)).map(|start| *start as usize)
    }

    /// The line that holds `at`, without its break.
    pub(super) fn line(&self, at: usize) -> &str {
        let end = self.next_line_start(at).unwrap_or(self.text.len());
        self.text[self.line_start(at)..end].trim_end_matches(['\r', '\n'])
    }

    pub(super) fn line_end(&self, at: usize) -> usize {
        self.line_start(at) + self.line(at).len()
    }

    /// The blanks that start the line that holds `at`.
    pub(super) fn indentation(&self, at: usize) -> &str {
        let line = self.line(at);
        &line[..line.len() - line.trim_start_matches([' ', '\t']).len()]
    }

    pub(super) fn column(&self, at: usize) -> usize {
        at - self.line_start(at)
    }

    /// The break that ends the line that holds `at`, or else the line before.
    pub(super) fn line_break(&self, at: usize) -> &'static str {
        let before = &self.text[..self.next_line_start(at).unwrap_or(self.line_start(at))];
        ["\r\n", "\r"].into_iter().find(|end| before.ends_with(end)).unwrap_or("\n")
    }

    pub(super) fn refusal(&self, at: usize, problem: impl Into<String>) -> Refusal {
        Refusal { line: self.line_number(at), problem: problem.into() }
    }
}
