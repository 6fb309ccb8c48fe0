//! `run --trace`: a timeline in the Trace Event Format, which Perfetto opens.
//!
//! It is written as the job goes. The format lets the closing bracket be missing.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use ebbtide_meter::{Activity, Figure, Sheet, Span, now};
use serde_json::{Value, json};

use super::ledger::Ledger;

/// Perfetto cannot open much more in a browser.
const MOST_EVENTS: u64 = 4_000_000;
/// Above any real thread's id, so that each loader of a process can have a track.
const FIRST_TRACK: u32 = 1 << 22;

pub(super) struct Trace {
    /// Keeps the first error.
    file: io::Result<BufWriter<File>>,
    began_at: u64,
    events: u64,
    lost: u64,
    /// Pairs of a process and a track.
    named: HashSet<(u32, u32)>,
}

impl Trace {
    pub(super) fn new(file: File) -> Self {
        let mut file = BufWriter::new(file);
        let file = file.write_all(b"[").map(|()| file);
        Self { file, began_at: now(), events: 0, lost: 0, named: HashSet::new() }
    }

    pub(super) fn drain(&mut self, ledger: &Ledger) {
        for loader in &ledger.loaders {
            let (name, rank) = (&loader.label.name, loader.label.rank);
            let track = (loader.pid, FIRST_TRACK.saturating_add(loader.label.number));
            if self.name_track(track, name) {
                self.name("process_name", track, &format!("rank {rank}"));
            }
            self.drain_sheet(&loader.sheet, track);
            for crew in &loader.crews.open {
                for worker in &crew.workers {
                    let track = (worker.pid, worker.pid);
                    if self.name_track(track, "batches") {
                        self.name(
                            "process_name",
                            track,
                            &format!("rank {rank}, worker for {name}"),
                        );
                        let (from, to) = (crew.began_at, worker.sheet.figures()[Figure::FirstAt]);
                        self.span(&Span { activity: Activity::Start, batch: 0, from, to }, track);
                    }
                    self.drain_sheet(&worker.sheet, track);
                }
            }
        }
        self.write(BufWriter::flush);
    }

    /// Returns how many spans are missing.
    pub(super) fn finish(mut self) -> io::Result<u64> {
        self.write(|file| file.write_all(b"\n]\n").and_then(|()| file.flush()));
        self.file.map(|_| self.lost)
    }

    fn drain_sheet(&mut self, sheet: &Sheet, track: (u32, u32)) {
        let (spans, lost) = sheet.drain_spans();
        self.lost = self.lost.saturating_add(lost);
        spans.iter().for_each(|span| self.span(span, track));
    }

    fn span(&mut self, span: &Span, (pid, mut tid): (u32, u32)) {
        let name = match span.activity {
            Activity::Start => "start",
            Activity::Wait => "wait",
            Activity::Step => "step",
            Activity::Stop => "stop",
            Activity::Load => "load",
            Activity::Collate => "collate",
            Activity::Send => "send",
        };
        // Another thread sends, while the next batch is loaded.
        if span.activity == Activity::Send {
            tid = FIRST_TRACK;
            self.name_track((pid, tid), "sending");
        }
        let [from, to] = [span.from, span.to].map(|at| at.saturating_sub(self.began_at) / 1000);
        let (length, batch) = (to.saturating_sub(from), span.batch);
        self.event(format_args!(
            r#"{{"ph":"X","name":"{name}","pid":{pid},"tid":{tid},"ts":{from},"dur":{length},"args":{{"batch":{batch}}}}}"#
        ));
    }

    /// Returns whether it is new.
    fn name_track(&mut self, track: (u32, u32), name: &str) -> bool {
        let is_new = self.events < MOST_EVENTS && self.named.insert(track);
        if is_new {
            self.name("thread_name", track, name);
        }
        is_new
    }

    fn name(&mut self, kind: &str, (pid, tid): (u32, u32), name: &str) {
        let event: Value =
            json!({ "ph": "M", "name": kind, "pid": pid, "tid": tid, "args": { "name": name } });
        self.event(event);
    }

    fn event(&mut self, event: impl std::fmt::Display) {
        if self.events >= MOST_EVENTS {
            self.lost = self.lost.saturating_add(1);
            return;
        }
        let comma = if self.events > 0 { "," } else { "" };
        self.events += 1;
        self.write(|file| write!(file, "{comma}\n{event}"));
    }

    fn write(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.file.as_mut().map(write) {
            self.file = Err(error);
        }
    }
}
