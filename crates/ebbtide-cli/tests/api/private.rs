//! Private stores depend on the environment, so each test runs itself again in its own.

use std::process::Command;

use ebbtide::internal::{Address, Deadline, Reports, observe_inventory};
use ebbtide::{Config, Error, Size, Store};

use crate::{EBBTIDE, NO_WAIT, Served, eventually, read_in_child};

const INSIDE_VARIABLE: &str = "EBBTIDE_TEST_INSIDE";

/// In the outer process, runs the calling test as `prepare` arranges, and returns false.
fn is_inside(prepare: impl FnOnce(&mut Command) -> &mut Command) -> bool {
    if std::env::var_os(INSIDE_VARIABLE).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]);
    command.env_clear().env(INSIDE_VARIABLE, "1").env("EBBTIDE_COMMAND", EBBTIDE);
    let output = prepare(&mut command).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("ok. 1 passed"), "{report}");
    false
}

#[test]
fn an_observer_gets_the_inventory_without_names() {
    if !is_inside(|command| command) {
        return;
    }
    let store = Store::connect().unwrap();
    let object = store.put(&[1; 1000]).unwrap();
    store.set_name("secret", &object, None).unwrap();
    let session = object.session();
    let own = Reports(session).inventory(10, Deadline::after(NO_WAIT)).unwrap();
    let without_secret = Address::from_bytes(session.address().to_string().as_bytes());
    let observed = observe_inventory(&without_secret, 10, Deadline::after(NO_WAIT)).unwrap();
    assert_eq!(own.objects[0].name.as_deref(), Some("secret"));
    assert_eq!((observed.objects[0].id, &observed.objects[0].name), (object.id(), &None));
    assert_eq!(observed.objects[0].holder_pids, [std::process::id()]);
    assert_eq!(observed.members, own.members);
    assert_eq!(store.stats().unwrap().tenant, "default");
}

fn has_store(pid: u32) -> bool {
    let maps = std::fs::read_to_string(format!("/proc/{pid}/maps"));
    maps.is_ok_and(|maps| maps.contains("memfd:ebbtide"))
}

#[test]
fn the_jobs_store_lasts_between_connections_and_can_be_shared() {
    if is_inside(|command| command) {
        let store = Store::connect().unwrap();
        store.set_name("name", &store.put(b"value").unwrap(), None).unwrap();
        drop(store);
        assert_eq!(read_in_child(&Store::connect().unwrap(), "name"), b"value");
    }
}

#[test]
fn a_started_store_is_apart_and_ends_with_its_last_member() {
    if is_inside(|command| command) {
        let store = Store::start(Config::default().limit(Size(16 << 20))).unwrap();
        store.set_name("name", &store.put(b"value").unwrap(), None).unwrap();
        assert_eq!(read_in_child(&store, "name"), b"value");
        assert!(Store::connect().unwrap().names().unwrap().is_empty());
        let stats = store.stats().unwrap();
        assert!(stats.limit_bytes == 16 << 20 && has_store(stats.keeper_pid));
        drop(store);
        eventually(|| !has_store(stats.keeper_pid));
    }
}

#[test]
fn connect_reaches_a_served_store_that_was_shared() {
    let (_served, store) = Served::start();
    if is_inside(|command| store.share_with(command)) {
        let shared = Store::connect().unwrap();
        shared.set_name("from inside", &shared.put(b"").unwrap(), None).unwrap();
    } else {
        assert!(store.lookup("from inside", NO_WAIT).unwrap().is_some());
    }
}

#[test]
fn without_the_command_the_error_says_what_to_do() {
    if is_inside(|command| command.env_remove("EBBTIDE_COMMAND").env("PATH", "/nowhere")) {
        let error = Store::connect().unwrap_err();
        assert!(matches!(error, Error::StoreGone(why) if why.contains("EBBTIDE_COMMAND")));
    }
}
