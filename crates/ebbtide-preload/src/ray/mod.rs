//! `run --ray`: makes a raylet return its object store's idle pages. No other program runs this.

mod bus_error;
mod doubt;
mod node;
mod pages;
mod plasma;
mod raylet;
mod status;
mod store_file;

use core::ffi::CStr;

use doubt::Doubt;

use crate::sys::start::Start;

/// `adaptive`, or for how many milliseconds freed memory stays warm.
const RETENTION: &CStr = c"EBBTIDE_RAY";
const WATCHER: &CStr = c"EBBTIDE_RUN";
const OWN_TRIMMING: &CStr = c"RAY_plasma_physical_trim_enabled";

pub(crate) fn attach_to_raylet(start: &Start) {
    if start.program_name() == b"raylet"
        && let Some(retention) = start.variable(RETENTION)
    {
        let _optional = start.variable(WATCHER).map(|name| status::announce(name.to_bytes()));
        attach(start, retention).unwrap_or_else(|doubt| status::say(&doubt));
    }
}

fn attach(start: &Start, retention: &CStr) -> Result<(), Doubt> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Doubt::Processor);
    }
    let is_on = |value: &CStr| value == c"1" || value.to_bytes().eq_ignore_ascii_case(b"true");
    if start.variable(OWN_TRIMMING).is_some_and(is_on) {
        return Err(Doubt::OwnTrimming);
    }
    node::attach(match retention.to_str() {
        Ok("adaptive") => None,
        text => Some(text.ok().and_then(|text| text.parse().ok()).ok_or(Doubt::Setting)?),
    })
}
