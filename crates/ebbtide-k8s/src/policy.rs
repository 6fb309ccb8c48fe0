//! The rule, as a MutatingAdmissionPolicy.

use serde_json::json;

use crate::rule::Rule;
use crate::rule::exemptions::{MPS_LABELS, SWITCH, WINDOWS_LABELS};
use crate::rule::pod::INFRASTRUCTURE;

/// The policy and its binding, as YAML. `version` is that of `admissionregistration.k8s.io`.
pub fn policy(rule: &Rule, version: &str) -> String {
    // JSON's strings, lists and maps are also CEL's.
    let is_chosen = match &rule.containers[..] {
        [] => format!(
            "(list == 'containers' || c.?restartPolicy.orValue('') == 'Always') && !(c.name in {})",
            json!(INFRASTRUCTURE)
        ),
        names => format!("c.name in {}", json!(names)),
    };
    [
        ("$VERSION", version.to_owned()),
        ("$SWITCH", SWITCH.to_owned()),
        ("$ON_WINDOWS", runs_only_on(&WINDOWS_LABELS)),
        ("$ON_MPS", runs_only_on(&MPS_LABELS)),
        ("$ARE_NAMED", (!rule.containers.is_empty()).to_string()),
        ("$SHM_PATH", shm_path_pattern()),
        ("$SOURCE", rule.volume_source().to_string()),
        // Last, since it holds the user's text.
        ("$IS_CHOSEN", is_chosen),
    ]
    .iter()
    .fold(include_str!("policy.yaml").to_owned(), |text, (name, value)| text.replace(name, value))
}

fn runs_only_on(labels: &[[&str; 2]]) -> String {
    let labels = json!(labels);
    let lines = [
        format!("{labels}.exists(label,"),
        "object.spec.?nodeSelector[?label[0]].orValue('') == label[1]) ||".into(),
        "object.spec.?affinity.?nodeAffinity.?requiredDuringSchedulingIgnoredDuringExecution"
            .into(),
        ".?nodeSelectorTerms.orValue([{}]).all(term,".into(),
        "term.?matchExpressions.orValue([]).exists(rule, rule.operator == 'In' &&".into(),
        format!("{labels}.exists(label,"),
        "rule.key == label[0] && rule.values == [label[1]])))".into(),
    ];
    lines.join("\n        ")
}

/// Matches each spelling of `/dev/shm`, with a slash added. CEL cannot loop, and no regular
/// expression can pair every `..` with its directory, so this pairs them three deep.
fn shm_path_pattern() -> String {
    let directory = r"([^/.][^/]*|\.[^/.][^/]*|\.\.[^/]+)/";
    let nowhere =
        (0..3).fold(r"\.?/".to_owned(), |inner, _| format!(r"\.?/|{directory}({inner})*\.\./"));
    format!(r"^(\.\./|{nowhere})*dev/({nowhere})*shm/({nowhere})*$")
}
