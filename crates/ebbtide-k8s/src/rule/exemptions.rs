//! The pods that a mount would harm, or that have opted out.

use ebbtide::internal::excerpt;

use super::place::{Malformed, Place};
use super::pod::Pod;
use crate::tree::Node;

/// On a pod, or on anything around it. As a label, it also turns on the policy in a namespace.
pub(crate) const SWITCH: &str = "ebbtide/shm";

/// A node's label, and its value.
type Label = [&'static str; 2];

pub(crate) const WINDOWS_LABELS: [Label; 2] =
    [["kubernetes.io/os", "windows"], ["beta.kubernetes.io/os", "windows"]];
pub(crate) const MPS_LABELS: [Label; 3] = [
    ["nvidia.com/gpu.sharing-strategy", "mps"],
    ["nvidia.com/mps.capable", "true"],
    ["cloud.google.com/gke-gpu-sharing-strategy", "mps"],
];

pub(super) const OVERLAY: &str = "it is a patch to another manifest. Use what Kustomize builds";

/// Why none of a pod's containers may be touched.
pub(super) fn of(pod: &Pod) -> Result<Option<String>, Malformed> {
    let patches_shm = |patch: &Node| patch.text().is_some_and(|text| text.contains("dev/shm"));
    let is_enabled = switch(pod)?;
    Ok(if is_enabled == Some(false) {
        Some(format!("it is annotated {SWITCH}: disabled"))
    } else if pod.spec.is_true("hostIPC") {
        Some("with hostIPC it has the node's /dev/shm, which a mount would hide".into())
    } else if is_for_windows(pod) {
        Some("it runs on Windows, which has no /dev/shm".into())
    } else if pod.settings("podSpecPatch").any(patches_shm) {
        Some("its podSpecPatch deals with /dev/shm".into())
    } else if is_enabled.is_none() && may_use_mps(pod) {
        Some(format!(
            "it seems to share a GPU by NVIDIA's MPS, whose own /dev/shm a mount would hide. \
             If it does not, annotate it {SWITCH}: enabled"
        ))
    } else {
        None
    })
}

/// Whether it has a directive of a strategic merge patch, in it or around it.
pub(super) fn is_overlay(pod: &Pod) -> bool {
    let is_directive = |key: &str| {
        ["$patch", "$retainKeys", "$setElementOrder/", "$deleteFromPrimitiveList/"]
            .iter()
            .any(|start| key.starts_with(start))
    };
    let is_marked = |place: &Place| place.value.entries().into_keys().any(is_directive);
    let mounts = pod.containers.iter().flat_map(|container| &container.mounts);
    let containers = pod.containers.iter().map(|container| &container.place);
    pod.spec.lineage().any(|place| place.value.find("$patch").is_some())
        || containers.chain(mounts).chain([&pod.spec]).any(is_marked)
        || pod.spec.value["volumes"].items().iter().any(|volume| volume.find("$patch").is_some())
}

/// The nearest annotation decides.
fn switch(pod: &Pod) -> Result<Option<bool>, Malformed> {
    let holders = ["annotations", "metadata.annotations", "podMetadata.annotations"];
    let mut annotations =
        pod.spec.lineage().flat_map(|place| holders.map(|h| place.select(h))).flatten();
    match annotations.find_map(|annotations| annotations.get(SWITCH)) {
        None => Ok(None),
        Some(switch) if switch.value.is("enabled") => Ok(Some(true)),
        Some(switch) if switch.value.is("disabled") => Ok(Some(false)),
        Some(switch) => Err(switch.malformed(format!(
            "the annotation {SWITCH} must be `disabled` or `enabled`, not {:?}",
            excerpt(switch.value.text().unwrap_or_default())
        ))),
    }
}

fn is_for_windows(pod: &Pod) -> bool {
    pod.settings("os").next().is_some_and(|os| os["name"].is("windows"))
        || runs_only_on(pod, &WINDOWS_LABELS)
}

fn may_use_mps(pod: &Pod) -> bool {
    let containers = || pod.containers.iter().map(|container| container.place.value);
    let mut variables =
        containers().flat_map(|c| c["env"].items()).filter_map(|v| v["name"].text());
    let mut resources = containers().flat_map(|c| c["resources"]["limits"].entries().into_keys());
    // Time-slicing gives its GPUs the same name, and mounts nothing.
    let is_shared_gpu = |name: &str| name.starts_with("nvidia.com/") && name.ends_with(".shared");
    let is_time_sliced = (pod.settings("nodeSelector").next())
        .is_some_and(|selector| selector["nvidia.com/gpu.sharing-strategy"].is("time-slicing"));
    runs_only_on(pod, &MPS_LABELS)
        || variables.any(|name| name.starts_with("CUDA_MPS_"))
        || (resources.any(is_shared_gpu) && !is_time_sliced)
}

/// Whether every node that it may run on has one of `labels`.
fn runs_only_on(pod: &Pod, labels: &[Label]) -> bool {
    let selects = |selector: &Node| labels.iter().any(|[key, value]| selector[key].is(value));
    let demands = |rule: &Node| {
        let [only] = rule["values"].items() else { return false };
        rule["operator"].is("In")
            && labels.iter().any(|[key, value]| rule["key"].is(key) && only.is(value))
    };
    let requires = |affinity: &Node| {
        let required = &affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let terms = required["nodeSelectorTerms"].items();
        !terms.is_empty()
            && terms.iter().all(|term| term["matchExpressions"].items().iter().any(demands))
    };
    pod.settings("nodeSelector").next().is_some_and(selects)
        || pod.settings("affinity").next().is_some_and(requires)
}
