//! The layout of an object, version 1. `docs/format.md` describes it for other languages.
//!
//! A 16-byte header gives the kind and where the data lies. An array's description follows the
//! header. Data always starts at a multiple of 64 bytes.

use std::io;
use std::ops::{Deref, DerefMut, Range};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::excerpt::excerpt;
use crate::units::to_usize;
use crate::{Error, Result};

const MAGIC: [u8; 2] = *b"eb";
const VERSION: u8 = 1;
const ALIGNMENT: usize = 64;
const PAGE: usize = 4096;
const HEADER_BYTES: usize = size_of::<Header>();
const DTYPE_BYTES: usize = 6;
const MAX_DIMENSIONS: usize = 64;

/// From this size on, an object has whole pages to itself.
pub(crate) const PAGED_FROM_BYTES: u64 = 32 * 1024;

const BYTES: u8 = 1;
const ARRAY: u8 = 2;
const PICKLE: u8 = 3;
const FORWARD: u8 = 4;
const IN_USE: u8 = 5;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: [u8; 2],
    version: u8,
    kind: u8,
    data_offset: u32,
    data_bytes: u64,
}

/// An array's description, borrowed from its owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ArrayHeader<'a> {
    /// NumPy's type string, such as `<f4`.
    pub dtype: &'a [u8],
    /// The length of each side.
    pub shape: &'a [u64],
    /// Whether it is column-major.
    pub fortran_order: bool,
}

impl ArrayHeader<'_> {
    /// The size of the data, if the description is one that the layout can hold.
    pub fn data_bytes(&self) -> Result<usize> {
        self.checked_bytes().ok_or_else(|| {
            Error::InvalidInput(if self.item_bytes().is_some() {
                format!("no array can have the shape {}", excerpt(format_args!("{:?}", self.shape)))
            } else {
                let dtype = excerpt(String::from_utf8_lossy(self.dtype));
                format!("{dtype:?} is not a plain number type, such as \"<f4\"")
            })
        })
    }

    #[inline(always)]
    fn item_bytes(&self) -> Option<usize> {
        let [b'<' | b'>' | b'|', kind @ ..] = self.dtype else { return None };
        match kind {
            b"b1" | b"i1" | b"u1" => Some(1),
            b"i2" | b"u2" | b"f2" => Some(2),
            b"i4" | b"u4" | b"f4" => Some(4),
            b"i8" | b"u8" | b"f8" | b"c8" => Some(8),
            b"c16" => Some(16),
            _ => None,
        }
    }

    #[inline(always)]
    fn checked_bytes(&self) -> Option<usize> {
        // NumPy's own bound, which an empty side does not lift.
        let mut sides = self.shape.iter().map(|side| to_usize(*side.max(&1)));
        let bytes = sides.try_fold(self.item_bytes()?, usize::checked_mul)?;
        let is_possible = bytes <= isize::MAX as usize && self.shape.len() <= MAX_DIMENSIONS;
        is_possible.then_some(if self.shape.contains(&0) { 0 } else { bytes })
    }
}

/// The element type and shape of a stored array.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Array {
    /// NumPy's type string: byte order, kind and size, such as `<f4` or `|u1`.
    pub dtype: String,
    /// The length of each side.
    pub shape: Vec<u64>,
    /// Whether the first index varies fastest.
    pub fortran_order: bool,
}

impl From<ArrayHeader<'_>> for Array {
    fn from(header: ArrayHeader<'_>) -> Self {
        let dtype = String::from_utf8_lossy(header.dtype).into_owned();
        Self { dtype, shape: header.shape.into(), fortran_order: header.fortran_order }
    }
}

/// What kind of value an object is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contents<'a> {
    /// Plain bytes.
    Bytes,
    /// An array that any language can read.
    Array(ArrayHeader<'a>),
    /// Private to the Python package.
    Pickle,
    /// In a queue, a ticket for a message that is too large to be a link of the list.
    Forward,
    /// Bytes that their sender still has in view, so that no receiver may write them in place.
    InUse,
}

/// What an object holds, and where in it the data lies.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout<'a> {
    /// What the header says.
    pub contents: Contents<'a>,
    /// Offsets from the object's start.
    pub data: Range<usize>,
}

impl<'a> Layout<'a> {
    /// The data comes right after the header, aligned.
    #[inline]
    pub fn new(contents: Contents<'a>, data_bytes: usize) -> Self {
        let description_bytes = match contents {
            Contents::Array(array) => 8 + 8 * array.shape.len(),
            _ => 0,
        };
        let start = (HEADER_BYTES + description_bytes).next_multiple_of(ALIGNMENT);
        Self { contents, data: start..start.saturating_add(data_bytes) }
    }

    /// Moves the data to where copying it from `source` is fast.
    #[inline]
    pub fn copied_from(mut self, source: *const u8) -> Self {
        let start = Self::fast_offset(self.data.start, source, self.data.len());
        self.data = start..start.saturating_add(self.data.len());
        self
    }

    /// An aligned offset in an object, from `earliest` on, for a copy of `bytes` from `source`.
    ///
    /// A destination just past its source, modulo 4096, makes the processor mistake loads for
    /// recent stores, which slows a large copy up to tenfold.
    #[inline]
    pub fn fast_offset(earliest: usize, source: *const u8, bytes: usize) -> usize {
        let aligned = earliest.next_multiple_of(ALIGNMENT);
        if (bytes as u64) < PAGED_FROM_BYTES {
            return aligned;
        }
        aligned + (source.addr() / ALIGNMENT * ALIGNMENT).wrapping_sub(aligned) % PAGE
    }

    /// How far [`Self::fast_offset`] may move `bytes` from the earliest aligned place.
    pub fn most_shift_bytes(bytes: usize) -> usize {
        if (bytes as u64) < PAGED_FROM_BYTES { 0 } else { PAGE - ALIGNMENT }
    }

    /// Writes all that comes before the data.
    #[inline]
    pub(crate) fn write(&self, object: &mut [u8]) {
        let kind = match self.contents {
            Contents::Bytes => BYTES,
            Contents::Pickle => PICKLE,
            Contents::Forward => FORWARD,
            Contents::InUse => IN_USE,
            Contents::Array(array) => {
                let mut fixed = [0; 8];
                fixed[..array.dtype.len()].copy_from_slice(array.dtype);
                fixed[DTYPE_BYTES..].copy_from_slice(&[
                    array.shape.len().try_into().unwrap_or(u8::MAX),
                    array.fortran_order.into(),
                ]);
                let (first, shape) = object[HEADER_BYTES..].split_at_mut(8);
                first.copy_from_slice(&fixed);
                shape[..8 * array.shape.len()].copy_from_slice(array.shape.as_bytes());
                ARRAY
            }
        };
        let (data_offset, data_bytes) =
            (self.data.start.try_into().unwrap_or(u32::MAX), self.data.len() as u64);
        let header = Header { magic: MAGIC, version: VERSION, kind, data_offset, data_bytes };
        object[..HEADER_BYTES].copy_from_slice(header.as_bytes());
    }

    #[inline]
    pub(crate) fn read(object: &'a [u8]) -> Result<Self> {
        Self::read_in_steps(object.len(), |bytes| &object[..bytes])
    }

    /// Checks everything, so that the data of an array is exactly as large as its shape says.
    /// `first` gives the object's first bytes, and is never asked for its data.
    #[inline(always)]
    pub(crate) fn read_in_steps(len: usize, first: impl Fn(usize) -> &'a [u8]) -> Result<Self> {
        let damaged = || Error::Protocol("the object's header is damaged".into());
        let header =
            Header::read_from_bytes(first(HEADER_BYTES.min(len))).map_err(|_| damaged())?;
        if header.magic == MAGIC && header.version != VERSION {
            return Err(Error::Protocol(format!(
                "the object has layout version {}, and this release reads {VERSION}. Upgrade ebbtide.",
                header.version
            )));
        }
        let start = header.data_offset as usize;
        let data = start..start.saturating_add(to_usize(header.data_bytes));
        let contents = match header.kind {
            BYTES => Contents::Bytes,
            PICKLE => Contents::Pickle,
            FORWARD => Contents::Forward,
            IN_USE => Contents::InUse,
            ARRAY => match first(start.min(len)).get(HEADER_BYTES..).and_then(read_array) {
                Some(array) if array.checked_bytes() == Some(data.len()) => Contents::Array(array),
                _ => return Err(damaged()),
            },
            _ => return Err(damaged()),
        };
        let fits = header.magic == MAGIC && start.is_multiple_of(ALIGNMENT) && data.end <= len;
        // The data may be handed out writable, so it must not include the header.
        if !fits || start < Layout::new(contents, 0).data.start {
            return Err(damaged());
        }
        Ok(Self { contents, data })
    }
}

#[inline]
fn read_array(description: &[u8]) -> Option<ArrayHeader<'_>> {
    let (fixed, rest) = description.split_first_chunk::<8>()?;
    let dtype = fixed[..DTYPE_BYTES].split(|byte| *byte == 0).next()?;
    let (shape, _) = <[u64]>::ref_from_prefix_with_elems(rest, fixed[DTYPE_BYTES].into()).ok()?;
    Some(ArrayHeader { dtype, shape, fortran_order: fixed[DTYPE_BYTES + 1] != 0 })
}

/// Heap memory that is aligned as an object is.
#[derive(Debug)]
pub(crate) struct AlignedBytes {
    room: Vec<u8>,
    start: usize,
}

impl AlignedBytes {
    pub(crate) fn zeroed(bytes: u64) -> io::Result<Self> {
        let (mut room, len) = (Vec::<u8>::new(), usize::try_from(bytes).unwrap_or(usize::MAX));
        room.try_reserve_exact(len.saturating_add(ALIGNMENT))?;
        let start = room.as_ptr().align_offset(ALIGNMENT);
        room.resize(start + len, 0);
        Ok(Self { room, start })
    }
}

impl Deref for AlignedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.room[self.start..]
    }
}

impl DerefMut for AlignedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[self.start..]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MATRIX: ArrayHeader = ArrayHeader { dtype: b"<f4", shape: &[2, 3], fortran_order: true };

    fn matrix() -> [u64; 11] {
        let mut object = [0; 11];
        Layout::new(Contents::Array(MATRIX), 24).write(object.as_mut_bytes());
        object
    }

    #[test]
    fn version_1_is_frozen() {
        let expected = b"eb\x01\x02\x40\0\0\0\x18\0\0\0\0\0\0\0<f4\0\0\0\x02\x01\
                         \x02\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0";
        let object = matrix();
        assert_eq!(&object.as_bytes()[..40], expected);
        let layout = Layout::read(object.as_bytes()).unwrap();
        assert_eq!(layout, Layout { contents: Contents::Array(MATRIX), data: 64..88 });
    }

    #[test]
    fn a_later_version_is_refused_by_number() {
        let mut object = matrix();
        object.as_mut_bytes()[2] = 9;
        assert!(Layout::read(object.as_bytes()).unwrap_err().to_string().contains("version 9"));
    }

    #[test]
    fn data_never_overlaps_the_header() {
        let mut object = matrix();
        object.as_mut_bytes()[4] = 0;
        assert!(Layout::read(object.as_bytes()).is_err());
    }

    proptest! {
        #[test]
        fn a_damaged_header_never_points_outside(edits: Vec<(u8, u8)>, len in 0..=88usize) {
            let mut object = matrix();
            for (at, byte) in edits.into_iter().take(3) {
                object.as_mut_bytes()[usize::from(at) % 40] = byte;
            }
            if let Ok(layout) = Layout::read(&object.as_bytes()[..len]) {
                prop_assert!(layout.data.end <= len);
            }
        }
    }
}
