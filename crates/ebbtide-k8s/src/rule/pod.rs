//! One view of a pod, however its kind spreads it out.

use ebbtide::internal::excerpt;

use super::place::{Malformed, Place};
use crate::tree::Node;

/// Containers that are known to have no use for a larger `/dev/shm`.
pub(crate) const INFRASTRUCTURE: [&str; 15] = [
    "cloud-sql-proxy",
    "cloudsql-proxy",
    "consul-dataplane",
    "daprd",
    "envoy",
    "envoy-sidecar",
    "gke-gcsfuse-sidecar",
    "istio-proxy",
    "kuma-sidecar",
    "linkerd-proxy",
    "pathways-proxy",
    "pathways-rm",
    "pathways-worker",
    "queue-proxy",
    "vault-agent",
];

const KSERVE_MODELS: [&str; 12] = [
    "model",
    "art",
    "huggingface",
    "lightgbm",
    "onnx",
    "paddle",
    "pmml",
    "pytorch",
    "sklearn",
    "tensorflow",
    "triton",
    "xgboost",
];

pub(super) struct Container<'a> {
    pub place: Place<'a>,
    pub name: &'a str,
    /// Its own, and those that it is given.
    pub mounts: Vec<Place<'a>>,
    /// Why it is skipped unless it is asked for by name.
    pub exemption: Option<&'static str>,
    /// A native sidecar shares the main containers' `/dev/shm`, and must go on doing so.
    pub is_sidecar: bool,
}

impl<'a> Container<'a> {
    fn at(place: Place<'a>, default_name: &'a str) -> Result<Self, Malformed> {
        if place.value.mapping().is_none() {
            return Err(place.malformed("a container must be a mapping"));
        }
        if place.value.find("volume_mounts").is_some() {
            return Err(place.malformed(
                "Kubernetes spells `volume_mounts` as `volumeMounts`. If this came from a client \
                 model's to_dict(), pass the model itself",
            ));
        }
        let name = place.text("name").filter(|name| !name.is_empty()).unwrap_or(default_name);
        let exemption = INFRASTRUCTURE.contains(&name).then_some("it is infrastructure");
        Ok(Self {
            name,
            mounts: place.mappings("volumeMounts")?,
            exemption,
            is_sidecar: false,
            place,
        })
    }

    fn exempt(self, reason: &'static str) -> Self {
        Self { exemption: Some(reason), ..self }
    }

    pub fn title(&self) -> String {
        match self.name {
            "" => "the container".into(),
            name => format!("container {}", excerpt(name)),
        }
    }

    pub fn shm_mount(&self) -> Option<&Place<'a>> {
        let is_shm = |path| segments(path) == ["dev", "shm"];
        self.mounts.iter().find(|mount| mount.text("mountPath").is_some_and(is_shm))
    }
}

/// A path as the container runtime reads it: from the root, and without `.` or `..`.
pub(super) fn segments(path: &str) -> Vec<&str> {
    path.split('/').fold(Vec::new(), |mut kept, segment| {
        match segment {
            "" | "." => {}
            ".." => drop(kept.pop()),
            name => kept.push(name),
        }
        kept
    })
}

pub(super) struct Pod<'a> {
    /// Where a new volume goes.
    pub spec: Place<'a>,
    /// What supplies the settings that `spec` lacks, the nearest first.
    defaults: Vec<Place<'a>>,
    pub containers: Vec<Container<'a>>,
    /// The nearest first.
    pub volumes: Vec<Place<'a>>,
    /// The metadata of claim templates, which become volumes too.
    pub claims: Vec<Place<'a>>,
    /// False where a controller may add more.
    pub lists_every_volume: bool,
    /// Whether its operator adds a mount where there is none.
    pub is_given_shm: bool,
}

impl<'a> Pod<'a> {
    pub fn at(spec: Place<'a>) -> Result<Self, Malformed> {
        let mut containers = Vec::new();
        for place in spec.mappings("containers")? {
            containers.push(Container::at(place, "")?);
        }
        for place in spec.mappings("initContainers")? {
            let container = Container::at(place, "")?;
            containers.push(match container.place.value["restartPolicy"].is("Always") {
                true => Container { is_sidecar: true, ..container },
                false => container.exempt("it is an init container"),
            });
        }
        Ok(Self {
            volumes: spec.mappings("volumes")?,
            spec,
            defaults: Vec::new(),
            containers,
            claims: Vec::new(),
            lists_every_volume: false,
            is_given_shm: false,
        })
    }

    pub fn of_kserve(component: Place<'a>) -> Result<Self, Malformed> {
        let mut pod = Self::at(component)?;
        // A mount here would replace one that the runtime has, and strand that one's volume.
        let reason = "it comes from a ServingRuntime, so patch that";
        for model in KSERVE_MODELS.iter().filter_map(|key| pod.spec.get(key)) {
            pod.containers.push(Container::at(model, "kserve-container")?.exempt(reason));
        }
        Ok(pod)
    }

    pub fn of_argo(workflow: &Place<'a>, template: Place<'a>) -> Result<Self, Malformed> {
        let mut pod = Self::at(template.clone())?;
        for key in ["container", "script"] {
            let Some(place) = template.get(key) else { continue };
            let mut container = Container::at(place, "main")?;
            let defaults = workflow.select(&format!("templateDefaults.{key}.volumeMounts.*"));
            container.mounts.extend(defaults);
            pod.containers.push(container);
        }
        if let Some(set) = template.get("containerSet") {
            for place in set.mappings("containers")? {
                let mut container = Container::at(place, "")?;
                container.mounts.extend(set.mappings("volumeMounts")?);
                pod.containers.push(container);
            }
        }
        for place in template.mappings("sidecars")? {
            let mut sidecar = Container::at(place, "")?;
            if sidecar.place.is_true("mirrorVolumeMounts") {
                sidecar = sidecar.exempt("it mirrors the main container's mounts");
            }
            pod.containers.push(sidecar);
        }
        pod.defaults.extend(workflow.get("templateDefaults"));
        pod.defaults.push(workflow.clone());
        for defaults in &pod.defaults {
            pod.volumes.extend(defaults.mappings("volumes")?);
        }
        pod.claims = workflow.select("volumeClaimTemplates.*.metadata");
        Ok(pod)
    }

    /// The nearest first.
    pub fn settings(&self, key: &'static str) -> impl Iterator<Item = &'a Node> {
        let holders = [&self.spec].into_iter().chain(&self.defaults);
        holders.map(move |holder| &holder.value[key]).filter(|value| !value.is_null())
    }
}
