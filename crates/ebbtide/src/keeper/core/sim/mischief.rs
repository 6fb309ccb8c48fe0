//! Members that send anything, and write anything into the table.
//!
//! The types can be deserialised, so that a fuzzer's bytes are a list of them.

use serde::Deserialize;

use super::{PAGE, Sim, blank_table};
use crate::keeper::Config;
use crate::keeper::core::{Budget, ClientId};
use crate::protocol::{BLOCK_ALIGNMENT, ChunkOrder, Quota, Reply, Request, encode};
use crate::sys::process::ProcessId;
use crate::table::{Hold, Shared, Table, Word};
use crate::units::MIB;
use crate::{Retain, Size};

/// The store's limit, headroom, retention, spilling and tenancy.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) struct Setting(pub u8);

/// Of a word. It wraps round at the table's end.
#[derive(Clone, Copy, Debug, Deserialize)]
pub(crate) enum Position {
    InTable(usize),
    InSlots(usize),
}

#[derive(Clone, Debug, Deserialize)]
pub(crate) enum Mischief {
    Send(Request),
    /// An object of this many cache lines, which gives the rest something real to damage.
    Put {
        lines: u16,
        is_kept: bool,
    },
    Write {
        position: Position,
        value: u64,
    },
    Flip {
        position: Position,
        bit: u8,
    },
    Fill {
        start: Position,
        count: usize,
        value: u64,
    },
    Disconnect(ClientId),
    Wait(u16),
    FinishWork,
    /// A chunk of this many pages, in a cache that is named if its key is even.
    Cache {
        key: u8,
        pages: u8,
    },
}

impl Setting {
    fn start(self, words: &[Word]) -> Sim<'_> {
        let field = |first_bit: u32| usize::from(self.0 >> first_bit & 3);
        let limit_bytes = [None, Some(MIB), Some(64 * MIB), Some(u64::MAX)][field(0)];
        let (adaptive, at_once) = (Retain::Adaptive, Retain::For(Default::default()));
        let retain = [adaptive, adaptive, at_once, Retain::Forever][field(2)];
        let config = Config::default().retain(retain);
        let mut sim = Sim::on(words, limit_bytes.map(Size).into_iter().fold(config, Config::limit));
        sim.kernel().capacity_bytes = [64 * MIB, 4 * MIB, 0, u64::MAX][field(4)];
        sim.kernel().running.insert(1);
        sim.keeper.admission.clearances.least_bytes = MIB;
        if field(6) & 1 != 0 {
            sim.keeper.enable_spilling(64 * MIB);
        }
        if let Some(limit_bytes) = limit_bytes.filter(|_| field(6) & 2 != 0) {
            let budget = Budget::default();
            budget.set_pool(limit_bytes / 4);
            sim.keeper.become_tenant("tenant", budget.open(|| ()));
            sim.keeper.set_terms(Quota { reserve_bytes: limit_bytes / 2, limit_bytes }, retain);
        }
        sim
    }
}

impl Position {
    /// The words from here on.
    fn of(self, words: &[Word]) -> &[Word] {
        let (words, position) = match self {
            Self::InTable(position) => (words, position),
            Self::InSlots(position) => (&words[Table::word_count(0)..], position),
        };
        &words[position % words.len()..]
    }
}

/// Panics unless the keeper keeps its books, and gives each request one reply that it can send.
pub(crate) fn endure(setting: Setting, mischief: impl IntoIterator<Item = Mischief>) {
    let words = blank_table();
    let mut sim = setting.start(&words);
    let member = sim.join();
    let mut waiting = Vec::new();
    for mischief in mischief {
        match mischief {
            Mischief::Send(request) => waiting.push(sim.send(request)),
            Mischief::Put { lines, is_kept } => {
                let bytes = u64::from(lines.max(1)) * BLOCK_ALIGNMENT;
                let Ok(grant) = sim.ask(member, bytes, 1) else { continue };
                for block in sim.claim_all(member, &grant, bytes) {
                    sim.back(&grant);
                    sim.seal(member, &block, bytes / 2);
                    if !is_kept {
                        sim.release(member, &block);
                    }
                }
            }
            Mischief::Write { position, value } => position.of(&words)[0].write(value),
            Mischief::Flip { position, bit } => {
                let word = &position.of(&words)[0];
                word.write(word.get() ^ 1 << (bit % 64));
            }
            Mischief::Fill { start, count, value } => {
                start.of(&words).iter().take(count).for_each(|word| word.write(value));
            }
            Mischief::Disconnect(client) => {
                sim.keeper.disconnected(client);
                sim.reply_to(client);
                waiting.retain(|waiter| *waiter != client);
            }
            Mischief::Wait(duration_ms) => sim.advance(u64::from(duration_ms % 4_096)),
            Mischief::Cache { key, pages } => {
                let Some(cache) = sim.open_cache(key, ProcessId::NOBODY, key % 2 == 0) else {
                    continue;
                };
                let order = ChunkOrder { cache, limit_bytes: None, is_index: pages % 4 == 0 };
                let bytes = u64::from(pages.max(1)) * PAGE;
                let grant = sim.ask_for_chunk(member, bytes, order);
                if let Some(chunk) = grant.and_then(|grant| sim.accept_chunk(member, &grant, bytes))
                {
                    sim.slot(chunk.id).release(member, Hold::View);
                }
            }
            Mischief::FinishWork => sim.finish_work(),
        }
        sim.check_books();
    }
    sim.advance(2_500);
    assert!(matches!(sim.call(Request::Stats), Reply::Stats(_)));
    for (_, reply) in &sim.keeper.clients.replies {
        assert!(encode(reply).is_ok(), "{reply:?} is too long to send");
    }
    let mut answered: Vec<_> =
        sim.keeper.clients.replies.iter().map(|(client, _)| *client).collect();
    answered.sort_unstable();
    assert_eq!(answered, waiting);
}
