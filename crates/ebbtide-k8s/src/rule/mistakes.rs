//! What can be wrong with a `/dev/shm` that is mounted. The API server accepts most of it.

use ebbtide::Size;
use ebbtide::internal::excerpt;

use super::place::Place;
use super::pod::{Container, Pod, segments};
use super::quantity::{LEAST_BYTES, bytes_of};

pub(super) struct Mistake<'a> {
    pub place: Place<'a>,
    pub problem: String,
    pub fix: String,
}

fn mistake<'a>(place: &Place<'a>, problem: String, fix: impl Into<String>) -> Option<Mistake<'a>> {
    Some(Mistake { place: place.clone(), problem, fix: fix.into() })
}

/// What a container has with no mount.
const DEFAULT_SHM_BYTES: f64 = (64 << 20) as f64;
const USE_MEMORY: &str = "make it `emptyDir: {medium: Memory}`";

pub(super) fn in_mount<'a>(container: &Container<'a>, mount: &Place<'a>) -> Option<Mistake<'a>> {
    let flag = mount.get("readOnly").filter(|_| mount.is_true("readOnly"))?;
    mistake(&flag, format!("{} cannot write to /dev/shm", container.title()), "remove `readOnly`")
}

/// For a mount whose volume is not in `volumes`.
pub(super) fn in_name<'a>(pod: &Pod<'a>, mount: &Place<'a>, name: &str) -> Option<Mistake<'a>> {
    let is_claim = pod.claims.iter().any(|claim| claim.text("name") == Some(name));
    let name = excerpt(name);
    if is_claim {
        let fix = "mount an `emptyDir: {medium: Memory}` there";
        return mistake(mount, format!("/dev/shm is on disk: {name} is a volume claim"), fix);
    }
    let problem = format!("/dev/shm is mounted from volume {name}, which the pod does not have");
    let fix = "add it to `volumes`, as `emptyDir: {medium: Memory}`";
    mistake(mount, problem, fix).filter(|_| pod.lists_every_volume)
}

pub(super) fn in_medium<'a>(volume: &Place<'a>, name: &str) -> Option<Mistake<'a>> {
    let name = excerpt(name);
    let on_disk = |what: &str| format!("/dev/shm is on disk: volume {name} is {what}");
    if let Some(host) = volume.get("hostPath") {
        let path = segments(host.text("path")?);
        let is_tmpfs = matches!(path[..], ["dev" | "run", ..] | ["var", "run", ..]);
        return mistake(&host, on_disk("a hostPath"), USE_MEMORY).filter(|_| !is_tmpfs);
    }
    // A volume with no source at all is an emptyDir.
    let source = volume.children().find(|child| child.key() != Some("name"));
    let source = volume.get("emptyDir").or(source).unwrap_or_else(|| volume.clone());
    if let Some(kind) = source.key().filter(|kind| *kind != "emptyDir") {
        let problem = format!("/dev/shm is not memory: volume {name} is of type {}", excerpt(kind));
        return mistake(&source, problem, USE_MEMORY);
    }
    match source.text("medium").unwrap_or_default() {
        "" => mistake(&source, on_disk("an emptyDir with no medium"), USE_MEMORY),
        medium if medium == "Memory" || medium.starts_with("HugePages") => None,
        medium => mistake(
            &source.get("medium")?,
            format!(
                "volume {name} has `medium: {}`, with which the pod will not start",
                excerpt(medium)
            ),
            "write `medium: Memory`",
        ),
    }
}

pub(super) fn in_size<'a>(volume: &Place<'a>, limit_bytes: Option<f64>) -> Option<Mistake<'a>> {
    let size = volume.get("emptyDir")?.get("sizeLimit")?;
    let text = size.value.text().unwrap_or("(not a scalar)").trim();
    // A placeholder, which something else fills in later.
    if text.contains(['$', '{']) {
        return None;
    }
    let (bytes, text) = (bytes_of(text), excerpt(text));
    let Some(bytes) = bytes else {
        let problem = format!("`sizeLimit: {text}` is not a Kubernetes quantity");
        return mistake(&size, problem, "write a size such as 512Mi or 8Gi");
    };
    if bytes > 0.0 && bytes < LEAST_BYTES as f64 {
        let problem = format!("`sizeLimit: {text}` means {bytes} bytes");
        let number = text.trim_end_matches(char::is_alphabetic);
        let fix = format!("write {number}Mi, if you mean mebibytes. It must be above 64Mi to help");
        return mistake(&size, problem, fix);
    }
    in_bytes(&size, &text, bytes, limit_bytes)
}

pub(super) fn in_bytes<'a>(
    place: &Place<'a>,
    size: &str,
    bytes: f64,
    limit_bytes: Option<f64>,
) -> Option<Mistake<'a>> {
    if bytes > 0.0 && bytes <= DEFAULT_SHM_BYTES {
        let problem = format!("`sizeLimit: {size}` is no more than the default /dev/shm of 64 MiB");
        return mistake(place, problem, "remove it, or write a size such as 8Gi");
    }
    let limit_bytes = limit_bytes?;
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "only shown")]
    let limit = Size(limit_bytes as u64);
    let problem = format!(
        "`sizeLimit: {size}` is above the memory limit of {limit}, which /dev/shm counts against"
    );
    mistake(place, problem, "lower the size, or raise the limit").filter(|_| bytes > limit_bytes)
}

/// The most that `writers` can put in a volume between them.
pub(super) fn memory_limit_bytes(pod: &Pod, writers: &[&Container]) -> Option<f64> {
    let limit = |of: &Place| bytes_of(of.value["resources"]["limits"]["memory"].text()?.trim());
    let together: Option<f64> = writers.iter().map(|writer| limit(&writer.place)).sum();
    together.into_iter().chain(limit(&pod.spec)).filter(|bytes| *bytes > 0.0).reduce(f64::min)
}
