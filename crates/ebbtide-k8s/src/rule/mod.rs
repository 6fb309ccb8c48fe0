//! The rule: a container with nothing at `/dev/shm` gets a memory-backed volume there.

mod kinds;
mod mistakes;
mod place;
pub(crate) mod pod;
mod quantity;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;

use ebbtide::internal::excerpt;
use kinds::{Found, Search};
use mistakes::Mistake;
use place::Place;
pub use place::Step;
use pod::{Container, Pod};
pub use quantity::SizeLimit;
use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Default)]
pub struct Rule {
    /// If there are any, only these get the mount, even if they are init or infrastructure.
    pub containers: Vec<String>,
    pub size_limit: Option<SizeLimit>,
}

/// An item for the list under `key` in the mapping at `holder`. The list may not exist yet.
#[derive(Serialize)]
pub struct Addition {
    pub holder: Vec<Step>,
    pub key: &'static str,
    pub item: Value,
}

pub enum Verdict {
    /// The container named lacks the mount, and the plan adds it.
    Missing(String),
    /// The rule leaves it as it is, so it takes a person to fix it.
    Mistake {
        problem: String,
        fix: String,
    },
    Skipped(String),
    Fine(String),
}

pub struct Remark {
    /// Such as `Deployment/train`.
    pub object: String,
    pub verdict: Verdict,
}

/// Reads as an account of a patch.
impl fmt::Display for Remark {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: ", self.object)?;
        match &self.verdict {
            Verdict::Missing(container) => write!(out, "mounted /dev/shm in {container}"),
            Verdict::Mistake { problem, fix } => write!(out, "warning: {problem}. Fix: {fix}"),
            Verdict::Skipped(text) | Verdict::Fine(text) => out.write_str(text),
        }
    }
}

/// Data that Kubernetes would not take, where the rule has to read it.
#[derive(Debug)]
pub struct Malformed {
    pub path: Vec<Step>,
    pub problem: String,
}

#[derive(Default)]
pub struct Plan {
    pub additions: Vec<Addition>,
    pub remarks: Vec<(Vec<Step>, Remark)>,
    /// Which of the rule's `containers` were seen.
    pub matched: BTreeSet<String>,
}

impl Rule {
    pub(crate) fn plan_document(&self, data: &Value) -> Result<Plan, Malformed> {
        let mut search = Search::default();
        search.document(&Place::root(data))?;
        self.plan(search)
    }

    /// Also takes a bare pod spec or template, and an object without a `kind`.
    pub fn plan_fragment(&self, data: &Value) -> Result<Plan, Malformed> {
        let mut search = Search::default();
        search.fragment(&Place::root(data))?;
        self.plan(search)
    }

    /// Fails if a container was asked for that no input has.
    pub fn expect_matched(&self, matched: &BTreeSet<String>) -> Result<(), String> {
        match self.containers.iter().find(|name| !matched.contains(*name)) {
            Some(name) => Err(format!("no workload has a container named {:?}", excerpt(name))),
            None => Ok(()),
        }
    }

    pub(crate) fn volume_source(&self) -> Value {
        match self.size_limit {
            Some(size) => json!({ "medium": "Memory", "sizeLimit": size.to_string() }),
            None => json!({ "medium": "Memory" }),
        }
    }

    fn plan(&self, search: Search) -> Result<Plan, Malformed> {
        let mut plan = Plan::default();
        for found in search.found {
            match found {
                Found::Pod(pod) => plan.pod(self, &pod)?,
                Found::Elsewhere(object, reason) => plan.skip(&object, "it", &reason),
            }
        }
        Ok(plan)
    }
}

type Volumes<'p, 'a> = HashMap<&'a str, &'p Place<'a>>;

impl Plan {
    fn pod(&mut self, rule: &Rule, pod: &Pod) -> Result<(), Malformed> {
        refuse_unrendered(pod)?;
        let is_named = |container: &&Container| rule.containers.iter().any(|n| n == container.name);
        self.matched.extend(pod.containers.iter().filter(is_named).map(|c| c.name.to_owned()));
        if let Some(reason) = pod.exemption()? {
            self.skip(&pod.spec, "the pod", &reason);
            return Ok(());
        }
        let volumes: Volumes =
            pod.volumes.iter().rev().filter_map(|v| Some((v.text("name")?, v))).collect();
        let name = volume_name(pod, &volumes);
        let mut writers: BTreeMap<&str, Vec<&Container>> = BTreeMap::new();
        for container in &pod.containers {
            let (place, title) = (&container.place, container.title());
            let exemption = match rule.containers[..] {
                [] => container.exemption,
                _ => (!is_named(&container)).then_some("it was not asked for"),
            };
            if let Some(mount) = container.shm_mount() {
                self.remark(mount, Verdict::Fine(format!("{title} already mounts /dev/shm")));
                self.note(mistakes::in_mount(container, mount));
                writers.entry(mount.text("name").unwrap_or_default()).or_default().push(container);
            } else if let Some(reason) = exemption {
                self.skip(place, &title, reason);
            } else {
                self.add(place, "volumeMounts", json!({ "name": name, "mountPath": "/dev/shm" }));
                self.remark(place, Verdict::Missing(title));
                writers.entry(&name).or_default().push(container);
            }
        }
        for (name, writers) in writers {
            self.volume(rule, pod, (name, volumes.get(name).copied()), &writers);
        }
        Ok(())
    }

    /// Adds or reviews the volume that `writers` have, or are getting, at `/dev/shm`.
    fn volume(
        &mut self,
        rule: &Rule,
        pod: &Pod,
        (name, volume): (&str, Option<&Place>),
        writers: &[&Container],
    ) {
        let limit_bytes = mistakes::memory_limit_bytes(pod, writers);
        if let Some(volume) = volume {
            self.note(mistakes::in_medium(volume, name));
            self.note(mistakes::in_size(volume, limit_bytes));
            if rule.size_limit.is_some() && writers.iter().any(|c| c.shm_mount().is_none()) {
                self.skip(volume, "the size limit", &format!("volume {name} is already there"));
            }
        } else if let Some(mount) = writers.iter().find_map(|writer| writer.shm_mount()) {
            self.note(mistakes::in_name(pod, mount, name));
        } else {
            self.add(
                &pod.spec,
                "volumes",
                json!({ "name": name, "emptyDir": rule.volume_source() }),
            );
            self.note(rule.size_limit.zip(limit_bytes).and_then(|(size, limit_bytes)| {
                mistakes::above_limit(&pod.spec, &size.to_string(), size.bytes as f64, limit_bytes)
            }));
        }
    }

    fn add(&mut self, holder: &Place, key: &'static str, item: Value) {
        self.additions.push(Addition { holder: holder.path(), key, item });
    }

    fn skip(&mut self, place: &Place, what: &str, reason: &str) {
        self.remark(place, Verdict::Skipped(format!("skipped {what}: {reason}")));
    }

    fn note(&mut self, mistake: Option<Mistake>) {
        if let Some(Mistake { place, problem, fix }) = mistake {
            self.remark(&place, Verdict::Mistake { problem, fix });
        }
    }

    fn remark(&mut self, place: &Place, verdict: Verdict) {
        let object = place.lineage().find_map(|object| {
            let (kind, metadata) = (object.text("kind")?, &object.value["metadata"]);
            let name = metadata["name"].as_str().or(metadata["generateName"].as_str());
            Some(name.map_or_else(|| kind.to_owned(), |name| format!("{kind}/{name}")))
        });
        let remark = Remark { object: object.map_or_else(|| "Pod".into(), excerpt), verdict };
        self.remarks.push((place.path(), remark));
    }
}

/// The first of `dshm`, `dshm-2` and so on that is a memory volume, or is free.
fn volume_name(pod: &Pod, volumes: &Volumes) -> String {
    let claims: HashSet<_> = pod.claims.iter().filter_map(|claim| claim.text("name")).collect();
    // A mount without a volume expects one from a controller.
    let mounts = pod.containers.iter().flat_map(|container| &container.mounts);
    let mounted: HashSet<_> = mounts.filter_map(|mount| mount.text("name")).collect();
    let will_do = |name: &str| match volumes.get(name) {
        _ if claims.contains(name) => false,
        Some(volume) => volume.value["emptyDir"]["medium"] == "Memory",
        None => !mounted.contains(name),
    };
    let mut name = "dshm".to_owned();
    for number in 2_usize.. {
        if will_do(&name) {
            break;
        }
        name = format!("dshm-{number}");
    }
    name
}

/// Catches a chart whose actions are all inside strings, which leaves it valid YAML.
fn refuse_unrendered(pod: &Pod) -> Result<(), Malformed> {
    let is_helm = |text: &str| {
        let actions = text.split_once("{{").map_or("", |parts| parts.1);
        [".Values", ".Release", ".Chart", "include "].iter().any(|word| actions.contains(word))
    };
    let names = pod.spec.lineage().flat_map(|place| place.select("metadata.name"));
    let fields = pod.containers.iter().flat_map(|container| {
        let paths = container.mounts.iter().map(|mount| mount.get("mountPath"));
        paths.chain(["name", "image"].map(|key| container.place.get(key))).flatten()
    });
    match names.chain(fields).find(|field| field.value.as_str().is_some_and(is_helm)) {
        Some(field) => Err(field.malformed(UNRENDERED)),
        None => Ok(()),
    }
}

pub(crate) const UNRENDERED: &str = "this is an unrendered template. Render it first, as in \
    `helm template . | ebbtide k8s patch`";
