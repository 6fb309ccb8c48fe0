//! What the rule adds to a document, and what it has to say of it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::rc::Rc;

use ebbtide::internal::excerpt;
use serde::Serialize;
use serde_json::{Value, json};

use super::kinds::{Found, Search};
use super::mistakes::{self, Mistake};
use super::place::{Malformed, Place};
use super::pod::{Container, Pod};
use super::quantity::SizeLimit;
use super::{exemptions, unknown};
use crate::tree::{Node, Step};

/// Which containers get a mount at `/dev/shm`, and how large its volume may grow.
#[derive(Clone, Default)]
pub struct Rule {
    /// If there are any, only these get the mount, even if they are init or infrastructure.
    pub containers: Vec<String>,
    /// For the volumes that it adds.
    pub size_limit: Option<SizeLimit>,
}

/// An item for the list under `key` in the mapping at `holder`. The list may not exist yet.
#[derive(Serialize)]
pub struct Addition {
    /// The path from the document's root.
    pub holder: Vec<Step>,
    /// Such as `volumes`.
    pub key: &'static str,
    /// What to append.
    pub item: Rc<Value>,
}

/// What the rule makes of a container or a pod.
pub enum Verdict {
    /// The container named lacks the mount, and a patch adds it.
    Missing(String),
    /// The rule leaves it as it is, so it takes a person to fix it.
    Mistake {
        /// What is wrong.
        problem: String,
        /// What to do about it.
        fix: String,
    },
    /// Left alone, for this reason.
    Skipped(String),
    /// It needs nothing, for this reason.
    Fine(String),
    /// It has containers, in a shape that the rule does not know.
    Unknown,
}

/// A verdict, and the object that it is on.
pub struct Remark {
    /// Such as `Deployment/train`.
    pub object: String,
    /// What the rule found.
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
            Verdict::Unknown => {
                out.write_str("not checked: it has containers, but its kind or layout is not known")
            }
        }
    }
}

/// All that the rule has to say of one document.
#[derive(Default)]
pub struct Changes {
    /// What a patch inserts.
    pub additions: Vec<Addition>,
    /// Each with the path of what it is about.
    pub remarks: Vec<(Vec<Step>, Remark)>,
    /// What else has containers, in a shape that the rule does not know.
    pub unknown: Vec<(Vec<Step>, Remark)>,
    /// How many objects had their pods looked at.
    pub workloads: usize,
    /// Which of the rule's `containers` were seen.
    pub matched: BTreeSet<String>,
    /// Each distinct item, so that a thousand pods share one.
    items: HashSet<Rc<Value>>,
}

impl Rule {
    pub(crate) fn for_document(&self, data: &Node, is_overlay: bool) -> Result<Changes, Malformed> {
        let (root, mut search) = (Place::root(data), Search::default());
        search.document(&root)?;
        let unknown = unknown::containers_besides(&root, &search.found);
        let mut changes = self.changes(search, is_overlay)?;
        changes.unknown = unknown.iter().map(|place| remark(place, Verdict::Unknown)).collect();
        Ok(changes)
    }

    /// Also takes a bare pod spec or template, and an object without a `kind`.
    pub fn for_fragment(&self, data: &Value) -> Result<Changes, Malformed> {
        let (data, mut search) = (Node::from(data), Search::default());
        search.fragment(&Place::root(&data))?;
        self.changes(search, false)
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

    fn changes(&self, search: Search, is_overlay: bool) -> Result<Changes, Malformed> {
        let (mut changes, mut workloads) = (Changes::default(), HashSet::new());
        for found in search.found {
            match found {
                Found::Pod(pod) if is_overlay || exemptions::is_overlay(&pod) => {
                    changes.skip(&pod.spec, "the pod", exemptions::OVERLAY);
                }
                Found::Pod(pod) => {
                    workloads.insert(pod.spec.object().map(|object| object.value.start));
                    changes.pod(self, &pod)?;
                }
                Found::Elsewhere(object, reason) => changes.skip(&object, "it", &reason),
            }
        }
        Ok(Changes { workloads: workloads.len(), ..changes })
    }
}

type Volumes<'p, 'a> = HashMap<&'a str, &'p Place<'a>>;

impl Changes {
    fn pod(&mut self, rule: &Rule, pod: &Pod) -> Result<(), Malformed> {
        refuse_unrendered(pod)?;
        let is_named = |container: &&Container| rule.containers.iter().any(|n| n == container.name);
        self.matched.extend(pod.containers.iter().filter(is_named).map(|c| c.name.to_owned()));
        if let Some(reason) = exemptions::of(pod)? {
            self.skip(&pod.spec, "the pod", &reason);
            return Ok(());
        }
        let volumes: Volumes =
            pod.volumes.iter().rev().filter_map(|v| Some((v.text("name")?, v))).collect();
        let name = volume_name(pod, &volumes);
        let mut writers: BTreeMap<&str, Vec<&Container>> = BTreeMap::new();
        let main_gains = (pod.containers.iter())
            .any(|c| !c.is_sidecar && c.exemption.is_none() && c.shm_mount().is_none());
        for container in &pod.containers {
            let (place, title) = (&container.place, container.title());
            let exemption = match rule.containers[..] {
                [] if container.is_sidecar && !main_gains => {
                    container.exemption.or(Some("it is a sidecar, and no main container gains one"))
                }
                [] => container.exemption,
                _ => (!is_named(&container)).then_some("it was not asked for"),
            };
            if let Some(mount) = container.shm_mount() {
                self.remark(mount, Verdict::Fine(format!("{title} already mounts /dev/shm")));
                self.note(mistakes::in_mount(container, mount));
                writers.entry(mount.text("name").unwrap_or_default()).or_default().push(container);
            } else if pod.is_given_shm {
                continue;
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
            self.note(rule.size_limit.and_then(|size| {
                mistakes::in_bytes(&pod.spec, &size.to_string(), size.bytes as f64, limit_bytes)
            }));
        }
    }

    fn add(&mut self, holder: &Place, key: &'static str, item: Value) {
        let item = self.items.get(&item).cloned().unwrap_or_else(|| item.into());
        self.items.insert(item.clone());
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
        self.remarks.push(remark(place, verdict));
    }
}

fn remark(place: &Place, verdict: Verdict) -> (Vec<Step>, Remark) {
    let object = place.lineage().find_map(|object| {
        let (kind, metadata) = (object.text("kind")?, &object.value["metadata"]);
        let name = metadata["name"].text().or(metadata["generateName"].text());
        Some(excerpt(name.map_or_else(|| kind.to_owned(), |name| format!("{kind}/{name}"))))
    });
    let is_pod = !matches!(verdict, Verdict::Unknown);
    let object = object.unwrap_or_else(|| if is_pod { "Pod" } else { "no kind" }.into());
    (place.path(), Remark { object, verdict })
}

/// The first of `dshm`, `dshm-2` and so on that is a memory volume, or is free.
fn volume_name(pod: &Pod, volumes: &Volumes) -> String {
    let claims: HashSet<_> = pod.claims.iter().filter_map(|claim| claim.text("name")).collect();
    // A mount without a volume expects one from a controller.
    let mounts = pod.containers.iter().flat_map(|container| &container.mounts);
    let mounted: HashSet<_> = mounts.filter_map(|mount| mount.text("name")).collect();
    let will_do = |name: &str| match volumes.get(name) {
        _ if claims.contains(name) => false,
        Some(volume) => volume.value["emptyDir"]["medium"].is("Memory"),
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
    match names.chain(fields).find(|field| field.value.text().is_some_and(is_helm)) {
        Some(field) => Err(field.malformed(UNRENDERED)),
        None => Ok(()),
    }
}

pub(crate) const UNRENDERED: &str = "this is an unrendered template. Render it first, as in \
    `helm template . | ebbtide k8s patch`";
