//! C strings that are built on the stack.

use core::ffi::CStr;
use core::fmt;

use arrayvec::ArrayVec;
use rustix::io::Errno;

/// Up to `N - 1` bytes, and always a NUL after them.
#[derive(Clone)]
pub struct Text<const N: usize>(ArrayVec<u8, N>);

/// Has room for any path that the kernel accepts.
pub type PathText = Text<4096>;

impl<const N: usize> Text<N> {
    /// The parts, one after another.
    #[inline]
    pub fn of(parts: &[&[u8]]) -> Result<Self, Errno> {
        let mut text = Self::default();
        parts.iter().try_for_each(|part| text.push(part))?;
        Ok(text)
    }

    /// As `format!` would give.
    pub fn format(text: fmt::Arguments<'_>) -> Result<Self, Errno> {
        let mut whole = Self::default();
        whole.append(text).map(|()| whole)
    }

    /// Adds as much of `text` as fits, and fails if that is not all.
    pub fn append(&mut self, text: fmt::Arguments<'_>) -> Result<(), Errno> {
        fmt::write(self, text).map_err(|_| Errno::NAMETOOLONG)
    }

    /// Keeps the first `len` bytes.
    pub fn truncate(&mut self, len: usize) {
        if len < self.bytes().len() {
            self.0.truncate(len);
            let _ = self.0.try_push(0);
        }
    }

    /// Adds `part`, or fails and changes nothing.
    pub fn push(&mut self, part: &[u8]) -> Result<(), Errno> {
        self.0.pop();
        let fits =
            part.len() < self.0.remaining_capacity() && self.0.try_extend_from_slice(part).is_ok();
        let _ = self.0.try_push(0);
        if fits { Ok(()) } else { Err(Errno::NAMETOOLONG) }
    }

    /// Without the NUL.
    pub fn bytes(&self) -> &[u8] {
        self.0.split_last().map_or(&[], |(_, bytes)| bytes)
    }

    /// As system calls take it.
    pub fn c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.0).unwrap_or_default()
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        let mut bytes = ArrayVec::new();
        let _ = bytes.try_push(0);
        Self(bytes)
    }
}

impl<const N: usize> fmt::Write for Text<N> {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        self.push(part.as_bytes()).map_err(|_| fmt::Error)
    }
}
