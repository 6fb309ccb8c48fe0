//! The threads that move objects between the arena and the spill file.

use std::hash::Hasher;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use twox_hash::XxHash3_64;
use zerocopy::IntoBytes;

use crate::Result;
use crate::error::Context;
use crate::keeper::core::{Transfer, Transferred};
use crate::protocol::{DiskFault, STRETCH_BYTES};
use crate::sys::{self, Bell, SharedWords, SpillFile};
use crate::units::to_usize;

/// For each direction, so that one checksums while another waits for the disk.
const THREADS: usize = 2;
/// A large object is moved in parts, several at a time, for the same reason.
const PART_BYTES: usize = 4 * STRETCH_BYTES;
const PARTS_AT_ONCE: usize = 3;
const WORD_BYTES: usize = size_of::<AtomicU64>();
/// Copied out and hashed at a time: so few that fetching the next overlaps with the hashing.
const HASHED_WORDS: usize = 256;

pub(super) type Finished = (Transfer, Result<Transferred, DiskFault>);

/// Its threads end, and the file with them, once it is dropped.
pub(super) struct Spiller {
    /// Apart, so that a reader never waits in line behind the writing ahead.
    writes: mpsc::Sender<Transfer>,
    reads: mpsc::Sender<Transfer>,
    pub finished: mpsc::Receiver<Finished>,
}

struct Mover {
    file: Arc<SpillFile>,
    /// Members may write it at any time, so it is never seen as plain bytes.
    arena: SharedWords,
}

impl Spiller {
    pub(super) fn start(
        file: Arc<SpillFile>,
        arena: BorrowedFd<'_>,
        arena_bytes: u64,
        bell: &Bell,
    ) -> Result<Self> {
        let arena = SharedWords::map(arena, arena_bytes).context("map the arena")?;
        let mover = Arc::new(Mover { file, arena });
        let (report, finished) = mpsc::channel();
        let crew = || -> Result<_> {
            let (sender, orders) = mpsc::channel::<Transfer>();
            let orders = Arc::new(Mutex::new(orders));
            for _ in 0..THREADS {
                let (orders, mover) = (orders.clone(), mover.clone());
                let (report, bell) = (report.clone(), bell.clone());
                let work = move || {
                    let next = || orders.lock().unwrap_or_else(PoisonError::into_inner).recv();
                    while let Ok(transfer) = next() {
                        let outcome = mover.perform(&transfer).map_err(|error| {
                            error.raw_os_error().map_or(DiskFault::Damaged, DiskFault::Errno)
                        });
                        if report.send((transfer, outcome)).is_err() {
                            return;
                        }
                        bell.ring();
                    }
                };
                let thread = std::thread::Builder::new().name("spiller".into());
                thread.spawn(work).context("start a thread")?;
            }
            Ok(sender)
        };
        Ok(Self { writes: crew()?, reads: crew()?, finished })
    }

    pub(super) fn send(&self, transfer: Transfer) {
        let is_read = matches!(transfer, Transfer::Read { .. } | Transfer::Peek { .. });
        let _ = if is_read { &self.reads } else { &self.writes }.send(transfer);
    }
}

impl Mover {
    fn perform(&self, transfer: &Transfer) -> io::Result<Transferred> {
        let mut done = Transferred::default();
        match transfer {
            Transfer::Write { memory, file_offset, known, .. } => {
                done.checksum =
                    self.with(memory, |words| self.write(words, *file_offset, *known))?;
            }
            Transfer::Read { memory, file_offset, .. } => {
                let read = |part: &[AtomicU64], at| self.read_part(part, file_offset + at);
                done.checksum = self.with(memory, |words| in_parts(words, read))?;
            }
            Transfer::Peek { file, .. } => done.bytes = self.peek(file)?,
            Transfer::Punch(holes) => holes.iter().try_for_each(|hole| self.file.punch(hole))?,
        }
        Ok(done)
    }

    /// Leaves nothing mapped, or the kernel would take the keeper for a large process to kill.
    fn with<T>(&self, memory: &Range<u64>, work: impl FnOnce(&[AtomicU64]) -> T) -> T {
        let page_bytes = sys::page_bytes();
        let pages =
            memory.start - memory.start % page_bytes..memory.end.next_multiple_of(page_bytes);
        self.arena.mapping().prefault(&pages);
        let words = to_usize(memory.start) / WORD_BYTES..to_usize(memory.end) / WORD_BYTES;
        let result = work(&self.arena.words()[words]);
        self.arena.mapping().forget(&pages);
        result
    }

    fn write(&self, words: &[AtomicU64], offset: u64, known: Option<u64>) -> io::Result<u64> {
        if let Some(known) = known
            && known == checksum(words, 0)
        {
            return Ok(known);
        }
        let bytes = size_of_val(words) as u64;
        self.file.check_room(bytes)?;
        let sum = in_parts(words, |part, at| self.write_part(part, offset + at))?;
        self.file.settle(&(offset..offset + bytes)).map(|()| sum)
    }

    fn write_part(&self, words: &[AtomicU64], offset: u64) -> io::Result<()> {
        if is_whole_pages(words) {
            return self.file.write(words, offset);
        }
        with_pages(size_of_val(words), |pages| {
            copy(words, pages);
            self.file.write(pages, offset)
        })
    }

    fn read_part(&self, words: &[AtomicU64], offset: u64) -> io::Result<()> {
        if is_whole_pages(words) {
            return self.file.read(words, offset);
        }
        with_pages(size_of_val(words), |pages| {
            self.file.read(pages, offset).map(|()| copy(pages, words))
        })
    }

    fn peek(&self, file: &Range<u64>) -> io::Result<Vec<u8>> {
        let start = file.start - file.start % sys::page_bytes();
        let wanted = to_usize(file.start - start)..to_usize(file.end - start);
        with_pages(wanted.end, |pages| {
            self.file.read(pages, start)?;
            let words: Vec<u64> = pages.iter().map(|word| word.load(Relaxed)).collect();
            Ok(words.as_bytes()[wanted].to_vec())
        })
    }
}

/// Gives `work` each part and where it starts, and returns the checksum of what that leaves.
fn in_parts(
    words: &[AtomicU64],
    work: impl Sync + Fn(&[AtomicU64], u64) -> io::Result<()>,
) -> io::Result<u64> {
    let helpers = size_of_val(words).div_ceil(PART_BYTES).clamp(1, PARTS_AT_ONCE) - 1;
    let parts = Mutex::new((0..).step_by(PART_BYTES).zip(words.chunks(PART_BYTES / WORD_BYTES)));
    let next = || parts.lock().unwrap_or_else(PoisonError::into_inner).next();
    let share = || {
        std::iter::from_fn(next).try_fold(0, |sum: u64, (at, part)| {
            work(part, at)?;
            io::Result::Ok(sum.wrapping_add(checksum(part, at / STRETCH_BYTES as u64)))
        })
    };
    std::thread::scope(|scope| {
        // A helper that cannot be started leaves its parts to the others.
        let start = |_| std::thread::Builder::new().spawn_scoped(scope, share).ok();
        let helpers: Vec<_> = (0..helpers).filter_map(start).collect();
        helpers.into_iter().try_fold(share()?, |sum, helper| {
            Ok(sum.wrapping_add(helper.join().map_err(|_| io::ErrorKind::Other)??))
        })
    })
}

/// What [`crate::protocol::checksum`] gives for the same bytes.
fn checksum(words: &[AtomicU64], first_stretch: u64) -> u64 {
    let mut copied = [0u64; HASHED_WORDS];
    let stretches = (first_stretch..).zip(words.chunks(STRETCH_BYTES / WORD_BYTES));
    let hashes = stretches.map(|(seed, stretch)| {
        let mut hasher = XxHash3_64::with_seed(seed);
        for piece in stretch.chunks(HASHED_WORDS) {
            copied.iter_mut().zip(piece).for_each(|(copy, word)| *copy = word.load(Relaxed));
            hasher.write(copied[..piece.len()].as_bytes());
        }
        hasher.finish()
    });
    hashes.fold(0, u64::wrapping_add)
}

fn copy(from: &[AtomicU64], to: &[AtomicU64]) {
    from.iter().zip(to).for_each(|(from, to)| to.store(from.load(Relaxed), Relaxed));
}

fn is_whole_pages(words: &[AtomicU64]) -> bool {
    (words.as_ptr().addr() | size_of_val(words)).is_multiple_of(to_usize(sys::page_bytes()))
}

/// Calls `work` with zeroed, aligned pages that have room for `bytes`.
fn with_pages<T>(bytes: usize, work: impl FnOnce(&[AtomicU64]) -> T) -> T {
    let page_bytes = to_usize(sys::page_bytes());
    let len = bytes.next_multiple_of(page_bytes) / WORD_BYTES;
    let buffer: Vec<_> = (0..len + page_bytes / WORD_BYTES).map(|_| AtomicU64::new(0)).collect();
    work(&buffer[buffer.as_ptr().align_offset(page_bytes)..][..len])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_the_same_checksum_from_plain_bytes() {
        for count in [8, HASHED_WORDS + 8, 2 * STRETCH_BYTES / WORD_BYTES + 8] {
            let plain: Vec<u64> = (0..count as u64).collect();
            let words: Vec<_> = plain.iter().copied().map(AtomicU64::new).collect();
            assert_eq!(checksum(&words, 3), crate::protocol::checksum(plain.as_bytes(), 3));
        }
    }
}
