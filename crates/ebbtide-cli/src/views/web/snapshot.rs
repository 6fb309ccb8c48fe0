//! What the page draws. It is served with the page, and so may change with it.

use ebbtide_census::Category;
use serde_json::{Value, json};

use super::timeline::Timeline;
use crate::survey::monitor::Monitor;
use crate::survey::{advice, tools};
use crate::views::json;
use crate::views::text::{self, Row};

const HOLDERS_NAMED: usize = 100;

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
    let advice = advice::largest_holders(survey).into_iter();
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
        "advice": Value::from_iter(advice.map(|way| json!([way.bytes, way.command, way.effect]))),
        "tools": Value::from_iter(readings.map(|r| json!([r.tool.trim(), r.used_bytes, r.reason]))),
        "stores": json::stores(survey),
        "timeline": timeline.to_json(survey),
    })
}
