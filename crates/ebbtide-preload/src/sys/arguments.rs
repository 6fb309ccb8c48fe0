//! The arguments and results of the C library's functions, as types that are safe to use.
//!
//! Each has the layout of its C type. Safe code cannot make a pointer among them from nothing: it
//! comes from a C caller, who vouches for it, or from a borrow.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::marker::PhantomData;
use core::ptr::null_mut;

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::CWD;
use rustix::io::Errno;

use super::start::c_str;

/// `const char *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Str<'a>(*const c_char, PhantomData<&'a CStr>);

impl<'a> Str<'a> {
    pub(crate) fn get(self) -> Option<&'a CStr> {
        // SAFETY: it is null, or a C string that lasts for the call.
        unsafe { c_str(self.0) }
    }

    /// The two bytes after a leading slash.
    #[inline(always)]
    pub(crate) fn top_initials(self) -> Option<[u8; 2]> {
        let bytes = self.0.cast::<u8>();
        // SAFETY: each is read only if the one before it is not the string's NUL.
        unsafe {
            let has_them = !bytes.is_null() && bytes.read() == b'/' && bytes.add(1).read() != 0;
            has_them.then(|| bytes.add(1).cast::<[u8; 2]>().read())
        }
    }
}

impl<'a> From<&'a CStr> for Str<'a> {
    fn from(text: &'a CStr) -> Self {
        Self(text.as_ptr(), PhantomData)
    }
}

/// `char *`, to a string that the function changes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Template<'a>(Str<'a>);

impl<'a> Template<'a> {
    pub(crate) fn text(self) -> Str<'a> {
        self.0
    }

    /// Does nothing unless `text` is as long.
    pub(crate) fn overwrite(self, text: &[u8]) {
        if self.0.get().is_some_and(|old| old.count_bytes() == text.len()) {
            // SAFETY: the caller gave this many bytes to be written.
            unsafe { self.0.0.cast_mut().copy_from(text.as_ptr().cast(), text.len()) };
        }
    }
}

/// A descriptor, or `AT_FDCWD`, or a mistake.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Fd<'a>(c_int, PhantomData<BorrowedFd<'a>>);

impl<'a> Fd<'a> {
    pub(crate) const CWD: Self = Self(libc::AT_FDCWD, PhantomData);
    pub(crate) const STDERR: Self = Self(libc::STDERR_FILENO, PhantomData);

    #[inline]
    pub(crate) fn get(self) -> Option<BorrowedFd<'a>> {
        // SAFETY: it is only passed to the kernel, as the caller asked, and never closed.
        (self.0 >= 0).then(|| unsafe { BorrowedFd::borrow_raw(self.0) })
    }
}

impl<'a> From<BorrowedFd<'a>> for Fd<'a> {
    fn from(descriptor: BorrowedFd<'a>) -> Self {
        Self(descriptor.as_raw_fd(), PhantomData)
    }
}

/// A path that is not null, and the folder that it starts from.
#[derive(Clone, Copy)]
pub(crate) struct At<'a>(BorrowedFd<'a>, Str<'a>);

impl<'a> At<'a> {
    #[inline]
    pub(crate) fn new(folder: Fd<'a>, path: Str<'a>) -> Option<Self> {
        let from_working_folder = Some(Self(CWD, path)).filter(|_| !path.0.is_null())?;
        match folder.get() {
            Some(folder) => Some(Self(folder, path)),
            None => Some(from_working_folder)
                .filter(|at| folder.0 == libc::AT_FDCWD || at.is_absolute()),
        }
    }

    pub(crate) fn folder(self) -> BorrowedFd<'a> {
        self.0
    }

    pub(crate) fn path(self) -> &'a CStr {
        self.1.get().unwrap_or_default()
    }

    #[inline]
    pub(crate) fn is_absolute(self) -> bool {
        // SAFETY: a C string has at least one byte.
        unsafe { self.1.0.cast::<u8>().read() == b'/' }
    }

    /// The path's first bytes, and zeros past its end.
    #[inline(always)]
    pub(crate) fn path_head(self) -> [u8; 4] {
        let after = |byte, index| {
            // SAFETY: each is read only if the one before it is not the string's NUL.
            if byte == 0 { 0 } else { unsafe { self.1.0.cast::<u8>().add(index).read() } }
        };
        let first = after(1, 0);
        let second = after(first, 1);
        let third = after(second, 2);
        [first, second, third, after(third, 3)]
    }

    #[inline]
    pub(crate) fn path_contains(self, part: &CStr) -> bool {
        // SAFETY: both are C strings.
        unsafe { !libc::strstr(self.1.0, part.as_ptr()).is_null() }
    }
}

/// A pointer that is only passed on.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Opaque(*mut c_void);

/// A pointer to a record that the function fills, or returns.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Copy for Out<T> {}
impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Out<T> {
    /// # Safety
    /// `record` must be valid, and have no other user, for as long as the result is used.
    pub(super) unsafe fn lending(record: *mut T) -> Self {
        Self(record)
    }

    /// For once the C library has filled it, or for records of plain numbers.
    #[inline]
    pub(crate) fn with<R>(self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        // SAFETY: the caller lent it for this call, and `work` is never given the pointer.
        unsafe { self.0.as_mut() }.map(work)
    }
}

impl Out<libc::stat> {
    /// `fstat`, whose symbol depends on the C library's age. The kernel's record is the same.
    pub(crate) fn fill_from(self, file: BorrowedFd) -> c_int {
        // SAFETY: the kernel checks the pointer, and writes one record.
        if unsafe { libc::syscall(libc::SYS_fstat, file.as_raw_fd(), self.0) } == 0 {
            0
        } else {
            -1
        }
    }
}

impl Out<libc::dirent64> {
    /// An entry is only as long as its name, so no reference to the whole record is made.
    #[inline]
    pub(crate) fn name_if_link<'a>(self) -> Option<&'a CStr> {
        // SAFETY: `readdir` returned it, and it lasts until the next call on its folder.
        unsafe {
            let is_link = !self.0.is_null() && (*self.0).d_type == libc::DT_LNK;
            is_link.then(|| CStr::from_ptr((&raw const (*self.0).d_name).cast()))
        }
    }

    pub(crate) fn make_regular(self, inode: u64) {
        if !self.0.is_null() {
            // SAFETY: it lies in the folder's own buffer, which is writable.
            unsafe { ((*self.0).d_type, (*self.0).d_ino) = (libc::DT_REG, inode) };
        }
    }
}

/// `DIR *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Listing(*mut libc::DIR);

impl Listing {
    pub(crate) fn folder(&self) -> Fd<'_> {
        // SAFETY: the C library has just read an entry from it.
        Fd(unsafe { libc::dirfd(self.0) }, PhantomData)
    }
}

/// `FILE *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Stream(*mut libc::FILE);

impl Stream {
    pub(crate) fn descriptor(&self) -> Fd<'_> {
        let before = errno();
        // SAFETY: the caller is about to write to it.
        let descriptor = unsafe { libc::fileno(self.0) };
        set_errno(before);
        Fd(descriptor, PhantomData)
    }

    /// Makes `ferror` true, which is all that many programs check.
    pub(crate) fn mark_failed(self) {
        // SAFETY: in glibc and musl a stream starts with its flags, and this bit is the error's.
        // Programs have that compiled in, through `ferror_unlocked`, so it cannot change.
        unsafe { core::sync::atomic::AtomicI32::from_ptr(self.0.cast()) }
            .fetch_or(0x20, core::sync::atomic::Ordering::Relaxed);
    }
}

/// `const struct iovec *`.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Buffers(*const libc::iovec);

impl Buffers {
    /// `count` must be the one that came with it.
    pub(crate) fn total_bytes(self, count: c_int) -> u64 {
        let is_valid = |count: &usize| *count <= 1024 && !self.0.is_null();
        let count = usize::try_from(count).ok().filter(is_valid).unwrap_or(0);
        // SAFETY: the caller passed that many.
        (0..count)
            .map(|index| unsafe { (*self.0.add(index)).iov_len } as u64)
            .fold(0, u64::saturating_add)
    }
}

/// The result of a function that reports failure through `errno`.
pub(crate) trait Outcome: Copy {
    const FAILURE: Self;

    fn is_failure(self) -> bool;

    #[inline]
    fn error(self) -> Option<Errno> {
        // Out of range only if another preloaded library failed without setting it.
        self.is_failure().then(|| Errno::from_raw_os_error(errno().clamp(1, 4095)))
    }

    fn fail(error: Errno) -> Self {
        set_errno(error.raw_os_error());
        Self::FAILURE
    }
}

macro_rules! outcomes {
    ($($type:ty: $failure:expr, |$value:pat_param| $is_failure:expr;)*) => {$(
        impl Outcome for $type {
            const FAILURE: Self = $failure;
            #[inline]
            fn is_failure(self) -> bool {
                let $value = self;
                $is_failure
            }
        }
    )*};
}

outcomes! {
    c_int: -1, |value| value == -1;
    isize: -1, |value| value == -1;
    usize: 0, |value| value == 0;
    Opaque: Opaque(null_mut()), |value| value.0.is_null();
    Stream: Stream(null_mut()), |value| value.0.is_null();
    Out<libc::dirent64>: Out(null_mut()), |value| value.0.is_null();
}

impl Outcome for () {
    const FAILURE: Self = ();

    fn is_failure(self) -> bool {
        false
    }
}

impl Opaque {
    /// As `realpath` returns a path: in this buffer of `PATH_MAX` bytes, or else on the heap.
    pub(crate) fn holding(self, path: &super::text::PathText) -> Self {
        let path = path.c_str().as_ptr();
        // SAFETY: a `PathText` is no longer than `PATH_MAX`, with its NUL.
        Self(
            unsafe {
                if self.0.is_null() {
                    libc::strdup(path)
                } else {
                    libc::strcpy(self.0.cast(), path)
                }
            }
            .cast(),
        )
    }
}

#[inline]
fn errno() -> c_int {
    // SAFETY: it points to this thread's own.
    unsafe { *libc::__errno_location() }
}

fn set_errno(value: c_int) {
    // SAFETY: it points to this thread's own.
    unsafe { *libc::__errno_location() = value };
}
