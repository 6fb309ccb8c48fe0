//! The rule, as a MutatingAdmissionPolicy.

use serde_json::json;

use crate::Rule;
use crate::rule::pod::{INFRASTRUCTURE, OS_LABELS, SWITCH};

/// The policy and its binding, as YAML. `version` is that of `admissionregistration.k8s.io`.
pub fn policy(rule: &Rule, version: &str) -> String {
    // JSON's strings, lists and maps are also CEL's.
    let is_chosen = match &rule.containers[..] {
        [] => format!("list == 'containers' && !(c.name in {})", json!(INFRASTRUCTURE)),
        names => format!("c.name in {}", json!(names)),
    };
    [
        ("$VERSION", version.to_owned()),
        ("$SWITCH", SWITCH.to_owned()),
        ("$OS_LABELS", json!(OS_LABELS).to_string()),
        ("$SHM_PATH", shm_path_pattern()),
        ("$SOURCE", rule.volume_source().to_string()),
        // Last, since it holds the user's text.
        ("$IS_CHOSEN", is_chosen),
    ]
    .iter()
    .fold(include_str!("policy.yaml").to_owned(), |text, (name, value)| text.replace(name, value))
}

/// Matches each spelling of `/dev/shm`, with a slash added. CEL cannot loop, and no regular
/// expression can pair every `..` with its directory, so this pairs them three deep.
fn shm_path_pattern() -> String {
    let directory = r"([^/.][^/]*|\.[^/.][^/]*|\.\.[^/]+)/";
    let nowhere =
        (0..3).fold(r"\.?/".to_owned(), |inner, _| format!(r"\.?/|{directory}({inner})*\.\./"));
    format!(r"^(\.\./|{nowhere})*dev/({nowhere})*shm/({nowhere})*$")
}
