//! Where each kind of object keeps its pods.

use ebbtide::internal::excerpt;

use super::place::{Malformed, Place};
use super::pod::Pod;

/// What an object runs.
pub(super) enum Found<'a> {
    Pod(Pod<'a>),
    /// Pods that are out of a patch's reach, and why.
    Elsewhere(Place<'a>, String),
}

const TEMPLATE: &str = "spec.template.spec";

/// A group of `None` matches any. Volcano and Knative reuse the names of core kinds.
fn pod_specs(group: Option<&str>, kind: &str) -> Option<&'static [&'static str]> {
    let is = |known: &str| group.is_none_or(|group| group == known);
    Some(match kind {
        "Pod" if is("") => &["spec"],
        "PodTemplate" if is("") => &["template.spec"],
        "ReplicationController" if is("") => &[TEMPLATE],
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" if is("apps") => &[TEMPLATE],
        "Job" if is("batch") => &[TEMPLATE],
        "CronJob" if is("batch") => &["spec.jobTemplate.spec.template.spec"],
        "Job" if is("batch.volcano.sh") => &["spec.tasks.*.template.spec"],
        "Service" | "Configuration" if is("serving.knative.dev") => &[TEMPLATE],
        "JobSet" if is("jobset.x-k8s.io") => &["spec.replicatedJobs.*.template.spec.template.spec"],
        "LeaderWorkerSet" if is("leaderworkerset.x-k8s.io") => {
            &["spec.leaderWorkerTemplate.*Template.spec"]
        }
        "Notebook" if is("kubeflow.org") => &[TEMPLATE],
        "TrainingRuntime" | "ClusterTrainingRuntime" if is("trainer.kubeflow.org") => {
            &["spec.template.spec.replicatedJobs.*.template.spec.template.spec"]
        }
        "ServingRuntime" | "ClusterServingRuntime" if is("serving.kserve.io") => {
            &["spec", "spec.workerSpec"]
        }
        _ if group == Some("kubeflow.org") && kind.ends_with("Job") => {
            &["spec.*ReplicaSpecs.*.template.spec"]
        }
        _ => return None,
    })
}

/// Their objects quote pod templates in order to match or describe them.
const QUOTING_GROUPS: [&str; 5] = [
    "apiextensions.k8s.io",
    "admissionregistration.k8s.io",
    "config.k8s.io",
    "gatekeeper.sh",
    "kyverno.io",
];

fn group_of(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |parts| parts.0)
}

/// Whether it is an object in which what looks like a container is none.
pub(super) fn is_only_data(object: &Place) -> bool {
    let group = object.text("apiVersion").map(group_of).unwrap_or_default();
    matches!(object.text("kind"), Some("ConfigMap" | "Secret"))
        || QUOTING_GROUPS.iter().any(|quoting| group.ends_with(quoting))
}

#[derive(Default)]
pub(super) struct Search<'a> {
    pub found: Vec<Found<'a>>,
}

impl<'a> Search<'a> {
    /// A file's document, which need not be meant for Kubernetes.
    pub fn document(&mut self, root: &Place<'a>) -> Result<(), Malformed> {
        match root.text("kind") {
            Some(kind) => self.object(root, root.text("apiVersion"), kind),
            None if root.value.is_list() => {
                root.children().try_for_each(|item| self.document(&item))
            }
            None => Ok(()),
        }
    }

    /// What a program has built, which may be part of an object, or lack a `kind`.
    pub fn fragment(&mut self, root: &Place<'a>) -> Result<(), Malformed> {
        if root.value.is_list() {
            return root.children().try_for_each(|item| self.fragment(&item));
        }
        if root.text("kind").is_some() {
            return self.document(root);
        }
        let mut specs = [Some(root.clone()), root.get("spec")].into_iter().flatten();
        match (specs.find(|spec| spec.get("containers").is_some()), root.get("items")) {
            (Some(spec), _) => self.pod(Pod::at(spec)?),
            (None, Some(items)) => self.fragment(&items)?,
            (None, None) => self.templates_within(root)?,
        }
        Ok(())
    }

    fn pod(&mut self, pod: Pod<'a>) {
        if !pod.containers.is_empty() {
            self.found.push(Found::Pod(pod));
        }
    }

    fn object(
        &mut self,
        object: &Place<'a>,
        api_version: Option<&str>,
        kind: &str,
    ) -> Result<(), Malformed> {
        let group = api_version.map(group_of);
        if let Some(patterns) = pod_specs(group, kind) {
            for spec in patterns.iter().flat_map(|pattern| object.select(pattern)) {
                let mut pod = Pod::at(spec)?;
                pod.claims = object.select("spec.volumeClaimTemplates.*.metadata");
                pod.lists_every_volume = matches!(group, Some("" | "apps" | "batch"));
                self.pod(pod);
            }
            return Ok(());
        }
        let is = |known: &str| group.is_none_or(|group| group == known);
        match kind {
            "RayCluster" | "RayJob" | "RayService" | "RayCronJob" if is("ray.io") => {
                let reason = "KubeRay mounts and sizes /dev/shm itself".into();
                self.found.push(Found::Elsewhere(object.clone(), reason));
                self.ray_groups(object)?;
            }
            "TrainJob" if is("trainer.kubeflow.org") => self.train_job(object),
            "InferenceService" if is("serving.kserve.io") => self.inference_service(object)?,
            "Workflow" | "WorkflowTemplate" | "ClusterWorkflowTemplate" | "CronWorkflow"
                if is("argoproj.io") =>
            {
                let spec = if kind == "CronWorkflow" { "spec.workflowSpec" } else { "spec" };
                for workflow in object.select(spec) {
                    self.argo_templates(&workflow, workflow.mappings("templates")?)?;
                }
            }
            _ if kind.ends_with("List") && object.value["items"].is_list() => {
                // The items of a PodList, as the API server sends it, have no kind of their own.
                for item in object.select("items.*") {
                    match item.text("kind") {
                        Some(_) => self.document(&item)?,
                        None => self.object(&item, api_version, &kind[..kind.len() - 4])?,
                    }
                }
            }
            _ if group.is_none_or(|group| QUOTING_GROUPS.iter().any(|g| group.ends_with(g))) => {}
            _ => self.templates_within(object)?,
        }
        Ok(())
    }

    /// Finds whole objects and pod templates inside a kind that we don't know.
    fn templates_within(&mut self, place: &Place<'a>) -> Result<(), Malformed> {
        for child in place.children() {
            if matches!(child.key(), Some("status" | "metadata")) {
                continue;
            }
            if child.text("apiVersion").is_some() && child.text("kind").is_some() {
                self.document(&child)?;
            } else if let Some(spec) = pod_spec_of_template(&child) {
                let mut pod = Pod::at(spec)?;
                pod.claims = place.select("volumeClaimTemplates.*.metadata");
                self.pod(pod);
            } else {
                self.templates_within(&child)?;
            }
        }
        Ok(())
    }

    /// KubeRay keeps a mount that is there, mistakes and all.
    fn ray_groups(&mut self, object: &Place<'a>) -> Result<(), Malformed> {
        let clusters = [
            "spec",
            "spec.rayClusterSpec",
            "spec.rayClusterConfig",
            "spec.jobTemplate.rayClusterSpec",
        ];
        for cluster in clusters.iter().flat_map(|pattern| object.select(pattern)) {
            let groups = ["headGroupSpec.template.spec", "workerGroupSpecs.*.template.spec"];
            for spec in groups.iter().flat_map(|pattern| cluster.select(pattern)) {
                let mut pod = Pod::at(spec)?;
                pod.is_given_shm = true;
                self.pod(pod);
            }
        }
        Ok(())
    }

    fn train_job(&mut self, job: &Place<'a>) {
        let runtime = &job.value["spec"]["runtimeRef"];
        let kind = excerpt(runtime["kind"].text().unwrap_or("ClusterTrainingRuntime"));
        let name = excerpt(runtime["name"].text().unwrap_or("that it names"));
        let reason = format!("its pods come from the {kind} {name}, so patch that");
        self.found.push(Found::Elsewhere(job.clone(), reason));
    }

    fn inference_service(&mut self, service: &Place<'a>) -> Result<(), Malformed> {
        let parts =
            ["spec.predictor", "spec.predictor.workerSpec", "spec.transformer", "spec.explainer"];
        for part in parts.iter().flat_map(|part| service.select(part)) {
            self.pod(Pod::of_kserve(part)?);
        }
        Ok(())
    }

    fn argo_templates(
        &mut self,
        workflow: &Place<'a>,
        templates: Vec<Place<'a>>,
    ) -> Result<(), Malformed> {
        for template in templates {
            let inline =
                [template.select("steps.*.*.inline"), template.select("dag.tasks.*.inline")];
            self.pod(Pod::of_argo(workflow, template)?);
            self.argo_templates(workflow, inline.concat())?;
        }
        Ok(())
    }
}

fn pod_spec_of_template<'a>(place: &Place<'a>) -> Option<Place<'a>> {
    let containers = place.value["spec"]["containers"].items();
    let are_containers = !containers.is_empty()
        && containers.iter().all(|c| c["name"].text().or(c["image"].text()).is_some());
    let is_template = place.key()?.to_lowercase().contains("template");
    place.get("spec").filter(|_| is_template && are_containers)
}
