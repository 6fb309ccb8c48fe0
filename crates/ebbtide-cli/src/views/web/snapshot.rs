//! What the page draws. It is served with the page, and so may change with it. Its text has
//! been made inert, since a browser too obeys the characters that reverse a line.

use ebbtide::internal::{ListedMember, ListedObject};
use ebbtide_census::Category;
use serde_json::{Value, json};

use super::timeline::Timeline;
use crate::survey::loaders::LiveLoader;
use crate::survey::monitor::Monitor;
use crate::survey::{SeenStore, Survey, advice, tools};
use crate::views::text::{self, Row, listed};
use crate::wording::{brief, shown};

const HOLDERS_NAMED: usize = 100;
const COMMAND_CHARS: usize = 256;

pub(super) fn to_json(monitor: &Monitor, timeline: &Timeline) -> Value {
    let (survey, census) = (&monitor.survey, &monitor.survey.census);
    let row = |row: &Row| json!({ "label": row.label, "machine": row.machine_bytes, "cgroup": row.cgroup_bytes, "note": row.note });
    let categories = Category::ALL.map(|category| {
        let (whole, parts) = text::every_row(survey, category, HOLDERS_NAMED);
        let mut entry = row(&whole);
        entry["key"] = category.name().into();
        entry["parts"] = parts.iter().map(row).collect();
        entry
    });
    let advice = advice::largest_holders(survey);
    let readings = tools::readings(census).into_iter();
    json!({
        "host": rustix::system::uname().nodename().to_string_lossy(),
        "age": monitor.census_age().as_secs(),
        "total": {
            "machine": census.machine.total_bytes,
            "cgroup": census.cgroup.as_ref().map(|cgroup| cgroup.account.total_bytes),
        },
        "limited": census.cgroup.as_ref().is_some_and(|cgroup| cgroup.limit_bytes.is_some()),
        "swap": census.machine.totals.swap.used_bytes,
        "categories": categories,
        "unseen": text::blind_spots(census),
        "advice": Value::from_iter(advice.steps.iter().map(|step| json!([step.gain(), step.command, step.effect]))),
        "more_advice": advice.left_out,
        "tools": Value::from_iter(readings.map(|r| json!([r.tool.trim(), r.used_bytes, r.reason]))),
        "stores": Value::from_iter(survey.followed().filter_map(|seen| store(survey, seen))),
        "loaders": Value::from_iter(survey.loaders.known.iter().map(loader)),
        "loaders_omission": survey.loaders.omission(),
        "timeline": timeline.to_json(survey),
    })
}

fn store(survey: &Survey, store: &SeenStore) -> Option<Value> {
    if store.stats.is_err() {
        store.trouble()?;
    }
    let member = |member: &ListedMember| {
        let command = survey.member(store, member.pid).map(|process| brief(process, COMMAND_CHARS));
        json!({ "pid": member.pid, "command": command, "bytes": member.bytes, "objects": member.objects })
    };
    Some(json!({
        "socket": shown(&store.socket),
        "tenant": store.last_stats.as_ref().map(|stats| shown(&stats.tenant)),
        "stats": store.stats.as_ref().ok(),
        "age": store.asked_at.elapsed().as_secs(),
        "trouble": store.trouble().map(|why| shown(why.to_string())),
        "members": Value::from_iter(store.members().iter().map(member)),
        "objects": Value::from_iter(store.objects().iter().map(object)),
        "omission": listed::omission(store),
    }))
}

fn loader(loader: &LiveLoader) -> Value {
    json!(LiveLoader { name: shown(&loader.name), ..loader.clone() })
}

fn object(object: &ListedObject) -> Value {
    json!({
        "name": listed::name(object),
        "bytes": object.bytes,
        "age": object.age.as_secs(),
        "place": listed::place(object),
        "creator": object.creator_pid,
        "holders": listed::holders(object),
        "origin": listed::origin(object),
    })
}
