//! Copying into a block, past the cache if the object would not stay there anyway.
//!
//! An ordinary store first reads the line that it overwrites. A non-temporal one does not, which
//! saves a third of the traffic, but leaves the reader to fetch the line from memory.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const MIB: usize = 1 << 20;
/// Bounds for an object's size, whatever the machine says of its cache.
const STREAM_FROM_BYTES: (usize, usize) = (4 * MIB, 32 * MIB);
const SMALLEST_STREAM_BYTES: usize = 16 * 1024;

/// Copies `source`, which is all or part of an object of `object_bytes`.
///
/// # Panics
/// If the two lengths differ.
#[inline]
pub fn copy_into_object(destination: &mut [u8], source: &[u8], object_bytes: usize) {
    if source.len() >= SMALLEST_STREAM_BYTES && outgrows_cache(object_bytes) {
        stream(destination, source);
    } else {
        destination.copy_from_slice(source);
    }
}

/// Copies from memory that another thread may free meanwhile. That gives `EFAULT` or other bytes,
/// where an ordinary copy would crash. It takes two or three times as long.
pub fn copy_through_kernel(destination: &mut [u8], source_address: usize) -> std::io::Result<()> {
    let mut copied = 0;
    while copied < destination.len() {
        let rest = &mut destination[copied..];
        let source = std::ptr::without_provenance_mut(source_address.wrapping_add(copied));
        let to = libc::iovec { iov_base: rest.as_mut_ptr().cast(), iov_len: rest.len() };
        let from = libc::iovec { iov_base: source, iov_len: rest.len() };
        // SAFETY: the kernel writes only within `rest`, and checks the source itself.
        let count = unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) };
        copied += usize::try_from(count).map_err(|_| std::io::Error::last_os_error())?;
    }
    Ok(())
}

/// A quarter of the cache: the source needs room too, and a pipeline has several objects in flight.
#[inline]
fn outgrows_cache(object_bytes: usize) -> bool {
    // Not a `OnceLock`, which a child could inherit half filled.
    static FROM_BYTES: AtomicUsize = AtomicUsize::new(0);
    let (least, most) = STREAM_FROM_BYTES;
    if object_bytes < least {
        return false;
    }
    if FROM_BYTES.load(Relaxed) == 0 {
        FROM_BYTES.store(cache_bytes().map_or(most, |all| (all / 4).clamp(least, most)), Relaxed);
    }
    object_bytes >= FROM_BYTES.load(Relaxed)
}

/// The kernel gives the part that one core can use, where `sysconf` may give the whole chip's.
#[cold]
fn cache_bytes() -> Option<usize> {
    let size = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/size").ok()?;
    size.trim().strip_suffix('K')?.parse::<usize>().ok()?.checked_mul(1024)
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(destination: &mut [u8], source: &[u8]) {
    destination.copy_from_slice(source);
}

#[cfg(target_arch = "x86_64")]
fn stream(destination: &mut [u8], source: &[u8]) {
    assert_eq!(destination.len(), source.len(), "a copy's two ends have one length");
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has just been asked.
        unsafe { stream_with_avx(destination, source) }
    } else {
        destination.copy_from_slice(source);
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn stream_with_avx(destination: &mut [u8], source: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    /// Whole cache lines, since a partly written one has to be read after all.
    #[repr(C, align(64))]
    struct Lines([__m256i; 4]);

    // SAFETY: any bytes are valid vectors, and the reverse.
    let (head, middle, tail) = unsafe { destination.align_to_mut::<Lines>() };
    let (source_head, rest) = source.split_at(head.len());
    let (source_middle, source_tail) = rest.split_at(size_of_val(middle));
    head.copy_from_slice(source_head);
    tail.copy_from_slice(source_tail);
    for (to, from) in middle.iter_mut().zip(source_middle.chunks_exact(size_of::<Lines>())) {
        let from = from.as_ptr().cast::<__m256i>();
        // SAFETY: `from` has four vectors' bytes, and `to` is aligned. Nothing touches `to`
        // before the fence.
        unsafe {
            // No closure or iterator, which only some builds would inline here.
            let to = to.0.as_mut_ptr();
            _mm256_stream_si256(to, _mm256_loadu_si256(from));
            _mm256_stream_si256(to.add(1), _mm256_loadu_si256(from.add(1)));
            _mm256_stream_si256(to.add(2), _mm256_loadu_si256(from.add(2)));
            _mm256_stream_si256(to.add(3), _mm256_loadu_si256(from.add(3)));
        }
    }
    // Without it, these stores could become visible after the seal that publishes them.
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_writes_exactly_its_bytes_at_every_alignment() {
        let source: Vec<u8> = (1..=251).cycle().take(1024).collect();
        for start in 0..130 {
            for len in [0, 1, 63, 64, 127, 128, 129, 191, 192, 500, 777] {
                let source = &source[start * 7 % 64..][..len];
                let (mut streamed, mut copied) = ([0; 1024], [0; 1024]);
                stream(&mut streamed[start..][..len], source);
                copied[start..][..len].copy_from_slice(source);
                assert_eq!(streamed, copied, "{len} bytes at {start}");
            }
        }
    }
}
