//! What `top --json` adds to `explain --json`. Every field here is a promise.

use ebbtide::internal::{ListedMember, ListedObject};
use serde_json::{Value, json};

use crate::survey::Survey;
use crate::text::unicode;

pub(crate) fn stores_to_json(survey: &Survey) -> Value {
    let entries = survey.stores.iter().filter_map(|store| {
        let stats = store.stats.as_ref().ok()?;
        let member = |member: &ListedMember| {
            json!({
                "pid": member.pid,
                "command": survey.member(store, member.pid).map(|process| unicode(&process.command)),
                "bytes": member.bytes,
                "objects": member.objects,
            })
        };
        Some(json!({
            "socket": unicode(&store.socket),
            "stats": stats,
            "members": Value::from_iter(store.inventory.members.iter().map(member)),
            "objects": Value::from_iter(store.inventory.objects.iter().map(object)),
        }))
    });
    entries.collect()
}

fn object(object: &ListedObject) -> Value {
    json!({
        "name": object.name,
        "bytes": object.bytes,
        "age_seconds": object.age.as_secs_f64(),
        "creator_pid": object.creator_pid,
        "holder_pids": object.holder_pids,
        "origin": object.origin,
    })
}
