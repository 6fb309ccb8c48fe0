//! The threads that move objects between the arena and the spill file.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, PoisonError, mpsc};

use crate::Result;
use crate::error::Context;
use crate::keeper::core::{Transfer, Transferred};
use crate::protocol::{DiskFault, STRETCH_BYTES, checksum};
use crate::sys::{self, Bell, Mapping, SpillFile};

/// For each direction, so that one checksums while another waits for the disk.
const THREADS: usize = 2;
/// A large object is moved in parts, several at a time, for the same reason.
const PART_BYTES: usize = 4 * STRETCH_BYTES;
const PARTS_AT_ONCE: usize = 3;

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
    arena: Mapping,
}

impl Spiller {
    pub(super) fn start(
        file: Arc<SpillFile>,
        arena: BorrowedFd<'_>,
        arena_bytes: u64,
        bell: &Bell,
    ) -> Result<Self> {
        let arena = Mapping::shared(arena, arena_bytes, true).context("map the arena")?;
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
                    self.with(memory, |bytes| self.write(bytes, *file_offset, *known))?;
            }
            Transfer::Read { memory, file_offset, .. } => {
                let read = |part: &mut [u8], at| self.read(part, file_offset + at);
                done.checksum = self.with(memory, |bytes| in_parts(bytes, read))?;
            }
            Transfer::Peek { file, .. } => {
                done.bytes.resize((file.end - file.start) as usize, 0);
                self.read(&mut done.bytes, file.start)?;
            }
            Transfer::Punch(holes) => holes.iter().try_for_each(|hole| self.file.punch(hole))?,
        }
        Ok(done)
    }

    /// Leaves nothing mapped, or the kernel would take the keeper for a large process to kill.
    #[allow(unsafe_code)]
    fn with<T>(&self, memory: &Range<u64>, work: impl FnOnce(&mut [u8]) -> T) -> T {
        let page_bytes = sys::page_bytes();
        let pages =
            memory.start - memory.start % page_bytes..memory.end.next_multiple_of(page_bytes);
        self.arena.prefault(&pages);
        let (start, len) = (self.arena.address(memory), (memory.end - memory.start) as usize);
        // SAFETY: the range is mapped, and is this transfer's alone among the keeper's threads.
        // A member may write it too, but its bytes are only copied and hashed, never relied on.
        let result = work(unsafe { std::slice::from_raw_parts_mut(start, len) });
        self.arena.forget(&pages);
        result
    }

    fn write(&self, bytes: &mut [u8], offset: u64, known: Option<u64>) -> io::Result<u64> {
        if let Some(known) = known
            && known == checksum(bytes, 0)
        {
            return Ok(known);
        }
        self.file.check_room(bytes.len() as u64)?;
        let sum = in_parts(bytes, |part, at| self.write_part(part, offset + at))?;
        self.file.settle(&(offset..offset + bytes.len() as u64)).map(|()| sum)
    }

    fn write_part(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        if is_whole_pages(bytes, offset) {
            return self.file.write(bytes, offset);
        }
        with_pages(bytes.len(), |pages| {
            pages[..bytes.len()].copy_from_slice(bytes);
            self.file.write(pages, offset)
        })
    }

    fn read(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        if is_whole_pages(bytes, offset) {
            return self.file.read(bytes, offset);
        }
        let skipped = (offset % sys::page_bytes()) as usize;
        with_pages(skipped + bytes.len(), |pages| {
            self.file.read(pages, offset - skipped as u64)?;
            bytes.copy_from_slice(&pages[skipped..][..bytes.len()]);
            Ok(())
        })
    }
}

/// Gives `work` each part and where it starts, and returns the checksum of what that leaves.
fn in_parts(
    bytes: &mut [u8],
    work: impl Sync + Fn(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<u64> {
    let helpers = bytes.len().div_ceil(PART_BYTES).clamp(1, PARTS_AT_ONCE) - 1;
    let parts = Mutex::new((0..).step_by(PART_BYTES).zip(bytes.chunks_mut(PART_BYTES)));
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

fn is_whole_pages(bytes: &[u8], offset: u64) -> bool {
    (bytes.as_ptr().addr() as u64 | bytes.len() as u64 | offset).is_multiple_of(sys::page_bytes())
}

/// Lends zeroed, aligned pages with room for `len` bytes.
fn with_pages<T>(len: usize, work: impl FnOnce(&mut [u8]) -> T) -> T {
    let page_bytes = sys::page_bytes() as usize;
    let len = len.next_multiple_of(page_bytes);
    let mut buffer = vec![0; len + page_bytes];
    let start = buffer.as_ptr().align_offset(page_bytes);
    work(&mut buffer[start..start + len])
}
