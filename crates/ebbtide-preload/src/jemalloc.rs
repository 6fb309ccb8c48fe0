//! Ray preloads its jemalloc into its servers only if `LD_PRELOAD` is unset. Where this library is
//! all that it names, the server starts again with the allocator that it would have had.

use core::ffi::CStr;

use crate::sys::start::Start;
use crate::sys::text::PathText;

const PRELOAD: &CStr = c"LD_PRELOAD";
/// Set across the restart, to what `LD_PRELOAD` was before.
const RESTARTED: &CStr = c"EBBTIDE_PRELOAD_WAS";
/// If it is `0`, the raylet removes all of `LD_PRELOAD` from its workers.
const ON_WORKERS: &CStr = c"RAY_LD_PRELOAD_ON_WORKERS";

pub(crate) fn keep_in_ray(start: &Start) {
    if !matches!(start.program_name(), b"raylet" | b"gcs_server") {
        return;
    }
    if start.variable(RESTARTED).is_none() {
        restart_with_jemalloc(start);
    }
    if let Some(ours) = start.variable(RESTARTED) {
        if start.variable(ON_WORKERS).is_none_or(|wanted| wanted == c"0") {
            start.set_variable(PRELOAD, Some(ours));
            start.set_variable(ON_WORKERS, None);
        }
        start.set_variable(RESTARTED, None);
    }
}

fn restart_with_jemalloc(start: &Start) -> Option<()> {
    let is_alone = |list: &&CStr| !list.to_bytes().iter().any(|byte| b": ".contains(byte));
    let ours = start.variable(PRELOAD).filter(is_alone)?;
    let jemalloc = match start.variable(c"RAY_JEMALLOC_LIB_PATH") {
        Some(chosen) => PathText::of(&[chosen.to_bytes()]),
        None => {
            // From ray/core/src/ray/raylet/raylet to ray/core.
            let core = start.program_path()?.to_bytes().rsplitn(5, |byte| *byte == b'/').nth(4)?;
            PathText::of(&[core, b"/libjemalloc.so"])
        }
    };
    let mut list = jemalloc.ok()?;
    rustix::fs::access(list.c_str(), rustix::fs::Access::READ_OK).ok()?;
    list.push(b":").and_then(|()| list.push(ours.to_bytes())).ok()?;

    let profiled = start.variable(c"RAY_JEMALLOC_PROFILE").unwrap_or_default().to_bytes();
    if profiled.split(|byte| *byte == b',').any(|name| name == start.program_name())
        && let Some(settings) = start.variable(c"RAY_JEMALLOC_CONF")
    {
        start.set_variable(c"MALLOC_CONF", Some(settings));
    }
    start.set_variable(RESTARTED, Some(ours));
    // Without the mark it would start again for ever.
    start.variable(RESTARTED)?;
    start.set_variable(PRELOAD, Some(list.c_str()));
    start.restart();
    None
}
