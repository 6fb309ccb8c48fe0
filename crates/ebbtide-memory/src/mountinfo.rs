//! The lines of `/proc/PID/mountinfo`. They are read at each request for memory, so parsing one
//! allocates nothing, and their paths may hold any bytes.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

/// One line.
pub struct Mount<'a> {
    /// The type of its file system, such as `tmpfs`.
    pub kind: &'a [u8],
    device: &'a [u8],
    root: &'a [u8],
    point: &'a [u8],
    options: &'a [u8],
}

impl<'a> Mount<'a> {
    /// The mounts in a whole file.
    pub fn all(mountinfo: &'a [u8]) -> impl Iterator<Item = Self> {
        mountinfo.split(|byte| *byte == b'\n').filter_map(|line| {
            let mut words = line.split(|byte| *byte == b' ');
            let (device, root, point) = (words.nth(2)?, words.next()?, words.next()?);
            let mut words = words.skip_while(|word| *word != b"-");
            Some(Self { kind: words.nth(1)?, device, root, point, options: words.nth(1)? })
        })
    }

    /// The major and minor number.
    pub fn device(&self) -> Option<(u32, u32)> {
        let (major, minor) = str::from_utf8(self.device).ok()?.split_once(':')?;
        Some((major.parse().ok()?, minor.parse().ok()?))
    }

    /// The directory of the file system that shows at [`Self::point`].
    pub fn root(&self) -> PathBuf {
        unescape(self.root)
    }

    /// Where it is mounted.
    pub fn point(&self) -> PathBuf {
        unescape(self.point)
    }

    /// Whether the file system has this option, with a value or without.
    pub fn has_option(&self, name: &str) -> bool {
        let mut options = self.options.split(|byte| *byte == b',');
        options.any(|option| matches!(option.strip_prefix(name.as_bytes()), Some([] | [b'=', ..])))
    }
}

/// The kernel writes awkward bytes as a backslash and three octal digits.
fn unescape(mut text: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let Some((&byte, rest)) = text.split_first() {
        let digits = rest.get(..3).filter(|_| byte == b'\\');
        let escaped =
            digits.and_then(|text| u8::from_str_radix(str::from_utf8(text).ok()?, 8).ok());
        path.push(escaped.unwrap_or(byte));
        text = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(path).into()
}
