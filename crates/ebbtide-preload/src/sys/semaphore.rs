//! Named semaphores in files of our own.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_uint, c_void};
use core::mem::transmute;
use core::ptr::null_mut;

use rustix::fd::BorrowedFd;
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};

use super::arguments::Outcome;
use super::symbols;

/// Follows the `sem_t` in our files. The C library's have zeros or nothing there.
const MARK: u64 = u64::from_le_bytes(*b"ebbtide!");
const MARK_OFFSET: usize = 128;
const FILE_BYTES: usize = MARK_OFFSET + 8;

/// `sem_t *`, from `sem_open`: the start of a mapped page.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Semaphore(*mut c_void);

impl Outcome for Semaphore {
    const FAILURE: Self = Self(null_mut());

    fn is_failure(self) -> bool {
        self.0.is_null()
    }
}

impl Semaphore {
    /// Makes `file`, which nobody else has yet, a semaphore.
    pub(crate) fn create(file: BorrowedFd, value: c_uint) -> Result<Self> {
        type Init = unsafe extern "C" fn(*mut c_void, c_int, c_uint) -> c_int;
        let init = symbols::next(c"sem_init").ok_or(Errno::NOSYS)?;
        rustix::io::pwrite(file, &MARK.to_ne_bytes(), MARK_OFFSET as u64)?;
        let semaphore = Self::map(file)?;
        // SAFETY: `Init` is that function's type, and the mapping has room for a `sem_t`.
        if unsafe { transmute::<*mut c_void, Init>(init.as_ptr())(semaphore.0, 1, value) } != 0 {
            semaphore.close_if_ours();
            return Err(Errno::INVAL);
        }
        Ok(semaphore)
    }

    pub(crate) fn map(file: BorrowedFd) -> Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks a free address.
        unsafe { rustix::mm::mmap(null_mut(), FILE_BYTES, access, MapFlags::SHARED, file, 0) }
            .map(Self)
    }

    /// Says whether it was. It must not be used afterwards.
    pub(crate) fn close_if_ours(self) -> bool {
        let starts_a_page = !self.0.is_null() && self.0.addr().is_multiple_of(4096);
        // SAFETY: the mark lies in the semaphore's page, and only our own mappings have it.
        starts_a_page
            && unsafe {
                self.0.byte_add(MARK_OFFSET).cast::<u64>().read() == MARK
                    && rustix::mm::munmap(self.0, FILE_BYTES).is_ok()
            }
    }
}
