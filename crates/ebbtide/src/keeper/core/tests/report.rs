//! What the keeper tells about itself, and keeping that true.

use std::convert::Infallible;
use std::time::Duration;

use super::sim::{PAGE, Sim};
use crate::keeper::Config;
use crate::protocol::{Inventory, ListedMember, Reply, Request};
use crate::table::Hold;
use crate::units::MIB;

fn inventory(sim: &mut Sim<'_>, largest: u16) -> Inventory {
    let fetch = |from_slot| match sim.call(Request::Inventory { from_slot, largest }) {
        Reply::Inventory(page) => Ok::<_, Infallible>(page),
        other => panic!("{other:?}"),
    };
    Inventory::gather(largest.into(), fetch).unwrap()
}

#[test]
fn the_inventory_adds_up_over_its_pages() {
    let mut sim = Sim::new(Config::default());
    let [writer, reader, idle] = [10, 11, 12].map(|pid| {
        let member = sim.join();
        sim.table.describe(member, pid, "");
        member
    });
    let first = sim.put(writer, MIB);
    sim.advance(5_000);
    (0..300).for_each(|_| _ = sim.put(writer, PAGE));
    let last = sim.put(writer, 2 * MIB);
    assert!(sim.slot(last.id).take(reader, Hold::View, last.id.generation()));
    let name = format!("a{}", "é".repeat(200));
    sim.call(Request::SetName { name: name.clone(), object: first.id, ttl_ms: None });

    let Inventory { members, objects, .. } = inventory(&mut sim, 2);
    let member = |pid, bytes, objects, sole_bytes| ListedMember { pid, bytes, objects, sole_bytes };
    let written = member(10, 3 * MIB + 300 * PAGE, 302, 300 * PAGE);
    assert_eq!(members, [written, member(11, 2 * MIB, 1, 0), member(12, 0, 0, 0)]);
    let [largest, named] = &objects[..] else { panic!("{objects:?}") };
    assert_eq!((largest.id, &largest.name, &largest.holder_pids), (last.id, &None, &vec![10, 11]));
    assert_eq!((named.bytes, named.name.as_deref()), (MIB, Some(&name[..255])));
    assert!(named.is_name_cut && named.frees_bytes == MIB);
    assert!(largest.age.is_zero() && named.age >= Duration::from_millis(4_750));

    [writer, reader, idle].into_iter().for_each(|member| sim.kill(member));
    let Inventory { members, objects, .. } = inventory(&mut sim, 2);
    assert!(members.is_empty() && objects.len() == 1 && objects[0].holder_pids.is_empty());
    assert_eq!(objects[0].creator_pid, 10);
}

#[test]
fn the_peak_outlasts_the_memory() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    sim.burst(member, MIB, 8);
    sim.advance(10_000);
    sim.burst(member, MIB, 2);
    let stats = sim.stats();
    assert!(stats.peak_bytes == 8 * MIB && stats.backed_bytes < 3 * MIB, "{stats:?}");
}

#[test]
fn a_trim_punches_again_for_a_single_page() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    sim.burst(member, MIB, 1);
    sim.kernel().pinned.insert(0..PAGE);
    assert_eq!((sim.call(Request::Trim), sim.backed_bytes()), (Reply::Done(true), PAGE));
    sim.kernel().pinned.clear();
    assert_eq!((sim.call(Request::Trim), sim.backed_bytes()), (Reply::Done(true), 0));
}

#[test]
fn short_lived_children_never_use_up_the_member_records() {
    let mut sim = Sim::new(Config::default());
    for _ in 0..3_000 {
        for child in [(); 3].map(|()| sim.join()) {
            sim.kill(child);
        }
        sim.advance(1);
    }
    assert!(sim.table.members().count() <= 300);
}
