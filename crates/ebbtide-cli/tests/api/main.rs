//! The public Rust interface, against real keepers. It is tested here, where the command is.
#![allow(clippy::unwrap_used)]

mod objects;
mod private;
mod queue;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use ebbtide::Store;
use tempfile::TempDir;

const EBBTIDE: &str = env!("CARGO_BIN_EXE_ebbtide");
const MIB: usize = 1 << 20;
const NO_WAIT: Duration = Duration::ZERO;
/// For what is sure to happen.
const PATIENCE: Duration = Duration::from_secs(60);

/// A running `ebbtide serve`, which is killed on drop.
struct Served {
    server: Child,
    directory: TempDir,
}

impl Served {
    fn start() -> (Self, Store) {
        let directory = tempfile::tempdir().unwrap();
        let server = Command::new(EBBTIDE)
            .args(["serve", "--limit", "64MiB", "--socket", "store.sock"])
            .current_dir(&directory)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut served = Self { server, directory };
        let said = BufReader::new(served.server.stderr.take().unwrap()).lines().next();
        assert!(said.unwrap().unwrap().contains("serving at"));
        let store = Store::connect_to(served.socket()).unwrap();
        (served, store)
    }

    fn socket(&self) -> PathBuf {
        self.directory.path().join("store.sock")
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < PATIENCE, "it never happened");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// What `ebbtide get NAME` prints in a process that the store is shared with.
fn read_in_child(store: &Store, name: &str) -> Vec<u8> {
    store.share_with(Command::new(EBBTIDE).args(["get", name])).output().unwrap().stdout
}
