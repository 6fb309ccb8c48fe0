//! A store's files, and the real kernel behind the core's `Host`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};

use ebbtide_memory::Gauge;
use rustix::process::{Resource, getrlimit};

use super::spiller::{Finished, Spiller};
use crate::error::Context;
use crate::keeper::Config;
use crate::keeper::core::{Host, Punch, Transfer};
use crate::protocol::{Payer, Welcome};
use crate::sys::process::ProcessId;
use crate::sys::{self, Abilities, Bell, HUGE_PAGE_BYTES, SharedWords, SpillFile, futex};
use crate::table::{KEEPER_WORD, MAX_SLOTS, MemberId, Table, Word};
use crate::units::{GIB, low_half};
use crate::{Error, Full, Limit, Result};

/// Address space is free, and a roomy arena does not fragment.
const ARENA_PER_LIMIT: u64 = 4;
const MAX_ARENA_BYTES: u64 = 16 * 1024 * GIB;
const MIN_SLOTS: u32 = 1024;
const MOST_PAYERS: usize = 1024;

pub(super) struct Files {
    pub arena: Arc<OwnedFd>,
    pub table: Arc<OwnedFd>,
    pub words: Arc<SharedWords>,
    pub spill: Option<Arc<SpillFile>>,
    pub welcome: Welcome,
    pub abilities: Abilities,
}

impl Files {
    pub(super) fn create(config: &Config) -> Result<Self> {
        // Members map the arena twice and the table once, under the limits that we inherited.
        let allowed = |resource| getrlimit(resource).current.unwrap_or(u64::MAX);
        let max_file_bytes = allowed(Resource::Fsize).min(allowed(Resource::As) / 8);
        let capacity_bytes = Gauge::of_this_process().capacity_bytes();
        let wanted_bytes =
            config.limit_bytes.unwrap_or(capacity_bytes).saturating_mul(ARENA_PER_LIMIT);
        let arena_bytes = wanted_bytes.clamp(GIB, MAX_ARENA_BYTES).min(max_file_bytes);
        let arena_bytes = arena_bytes - arena_bytes % HUGE_PAGE_BYTES;

        let table_bytes = |slots| Table::word_count(slots) as u64 * 8;
        let slots = std::iter::successors(Some(MAX_SLOTS), |slots| Some(slots / 2))
            .take_while(|slots| *slots >= MIN_SLOTS && arena_bytes > 0)
            .find(|slots| table_bytes(*slots) <= max_file_bytes)
            .ok_or_else(|| Full::new(Limit::FileSize { bytes: max_file_bytes }))?;

        let arena = sys::create_memfd("ebbtide-arena", arena_bytes).context("create the arena")?;
        let table =
            sys::create_memfd("ebbtide-table", table_bytes(slots)).context("create the table")?;
        let words = SharedWords::map(table.as_fd(), table_bytes(slots)).context("map the table")?;
        if !futex::back(&words.words()[KEEPER_WORD]) {
            return Err(Error::table_refused());
        }
        let store_id = u64::from_le_bytes(sys::random().context("get random bytes")?);
        let spill = config.open_spill_file()?.map(Arc::new);
        let welcome =
            Welcome { store_id, arena_bytes, slots, is_member: true, spills: spill.is_some() };
        let abilities = Abilities::probe(&arena);
        Ok(Self {
            arena: arena.into(),
            table: table.into(),
            words: words.into(),
            spill,
            welcome,
            abilities,
        })
    }

    pub(super) fn table(&self) -> Table<'_> {
        Table::new(self.words.words(), self.welcome.slots)
    }
}

pub(super) struct Linux {
    arena: Arc<OwnedFd>,
    table: Arc<OwnedFd>,
    gauge: Gauge,
    /// A job that has ended leaves its cache charged to the cgroups above its own.
    payers: RefCell<BTreeMap<Payer, Gauge>>,
    to_punch: mpsc::Sender<Punch>,
    punched: mpsc::Receiver<Punch>,
    spiller: Option<Spiller>,
    bell: Bell,
}

impl Linux {
    /// Punching has its own thread, because a writer can hold the file's lock for half a second.
    pub(super) fn new(files: &Files) -> Result<Self> {
        sys::heap::keep_small();
        let bell = Bell::new().context("create an eventfd")?;
        let start =
            |file| Spiller::start(file, files.arena.as_fd(), files.welcome.arena_bytes, &bell);
        let spiller = files.spill.clone().map(start).transpose()?;
        let (to_punch, orders) = mpsc::channel::<Punch>();
        let (report, punched) = mpsc::channel();
        let (arena, table, signal) = (files.arena.clone(), files.table.clone(), bell.clone());
        let puncher = move || {
            for mut punch in orders {
                for (file, holes) in [(&arena, &punch.arena), (&table, &punch.table)] {
                    // A failure leaves the pages backed, which the core's audit finds and retries.
                    for hole in holes {
                        punch.has_failed |= sys::punch(file, hole).is_err();
                    }
                }
                let _ = report.send(punch);
                signal.ring();
            }
        };
        std::thread::Builder::new()
            .name("puncher".into())
            .spawn(puncher)
            .context("start a thread")?;
        let (arena, table, gauge) =
            (files.arena.clone(), files.table.clone(), Gauge::of_this_process());
        Ok(Self {
            arena,
            table,
            gauge,
            payers: RefCell::default(),
            to_punch,
            punched,
            spiller,
            bell,
        })
    }

    /// Readable when the other threads have finished something.
    pub(super) fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub(super) fn finished(&self) -> (Vec<Punch>, Vec<Finished>) {
        self.bell.silence();
        let transfers = self.spiller.iter().flat_map(|spiller| spiller.finished.try_iter());
        (self.punched.try_iter().collect(), transfers.collect())
    }
}

impl Host for Linux {
    fn is_present(&self, member: MemberId) -> bool {
        sys::is_present(self.table.as_fd(), member.index())
    }

    fn can_watch(&self, process: ProcessId) -> bool {
        process.is_visible() && process.is_running()
    }

    fn is_running(&self, process: ProcessId) -> bool {
        process.is_running()
    }

    fn arena_backed_bytes(&self) -> u64 {
        sys::backed_bytes(&self.arena).unwrap_or(0)
    }

    fn table_backed_bytes(&self) -> u64 {
        sys::backed_bytes(&self.table).unwrap_or(0)
    }

    fn has_pages_in(&self, range: &Range<u64>) -> bool {
        sys::has_data(&self.arena, range)
    }

    fn headroom_bytes(&self) -> u64 {
        self.gauge.read().free_bytes
    }

    fn headroom_bytes_of(&self, payer: Payer, pid: u32) -> Option<u64> {
        let mut known = self.payers.borrow_mut();
        if !known.contains_key(&payer) {
            let mut gauges =
                [self.gauge.clone(), Gauge::of_process(pid)].into_iter().map(Gauge::fixed);
            let gauge = gauges.find(|gauge| Payer(low_half(gauge.cgroup_id())) == payer)?;
            if known.len() >= MOST_PAYERS {
                known.pop_first();
            }
            known.insert(payer, gauge);
        }
        Some(known.get(&payer)?.read().free_bytes)
    }

    fn machine_headroom_bytes(&self) -> u64 {
        self.gauge.machine().map_or(u64::MAX, |headroom| headroom.free_bytes)
    }

    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn back(&self, word: &Word) -> bool {
        futex::back(word)
    }

    fn trim_heap(&mut self) {
        sys::heap::trim();
    }

    fn start_punch(&mut self, punch: Punch) {
        // The thread ends only when this sender is dropped.
        let _ = self.to_punch.send(punch);
    }

    fn start_transfer(&mut self, transfer: Transfer) {
        if let Some(spiller) = &self.spiller {
            spiller.send(transfer);
        }
    }
}
