//! Each fix, as Docker, Compose, Kubernetes and a shell spell it.

#[derive(Clone, Copy)]
pub(super) enum Fix {
    Shm { gib: u64 },
    Memory { gib: u64 },
    Descriptors { count: u64 },
}

pub(super) struct Recipe {
    pub key: &'static str,
    pub title: &'static str,
    pub text: String,
}

impl Fix {
    pub(super) fn recipes(fixes: &[Self]) -> Vec<Recipe> {
        let each = |spell: fn(Self) -> String| fixes.iter().copied().map(spell).collect::<String>();
        let recipe = |key, title, text: String| Recipe { key, title, text: text.trim().into() };
        let recipes = [
            recipe("docker", "Docker, as options of `docker run`", each(Self::docker)),
            recipe("compose", "Compose, in the service", each(Self::compose)),
            recipe("kubernetes", "Kubernetes, in the pod's spec", Self::pod_spec(fixes)),
            recipe("shell", "Outside a container", each(Self::shell)),
        ];
        recipes.into_iter().filter(|recipe| !recipe.text.is_empty()).collect()
    }

    fn docker(self) -> String {
        match self {
            Self::Shm { gib } => format!("--shm-size={gib}g "),
            Self::Memory { gib } => format!("--memory={gib}g "),
            Self::Descriptors { count } => format!("--ulimit nofile={count} "),
        }
    }

    fn compose(self) -> String {
        match self {
            Self::Shm { gib } => format!("shm_size: {gib}gb\n"),
            Self::Memory { gib } => format!("mem_limit: {gib}g\n"),
            Self::Descriptors { count } => format!("ulimits:\n  nofile: {count}\n"),
        }
    }

    fn shell(self) -> String {
        match self {
            Self::Shm { gib } => format!("sudo mount -o remount,rw,size={gib}g /dev/shm\n"),
            Self::Memory { .. } => String::new(),
            Self::Descriptors { count } => format!("ulimit -n {count}\n"),
        }
    }

    fn pod_spec(fixes: &[Self]) -> String {
        let (mut container, mut volumes, mut remarks) = (Vec::new(), Vec::new(), Vec::new());
        for fix in fixes {
            match fix {
                Self::Shm { gib } => {
                    container.push("volumeMounts: [{name: dshm, mountPath: /dev/shm}]".into());
                    volumes.push(format!(
                        "volumes:\n  - name: dshm\n    emptyDir: {{medium: Memory, sizeLimit: {gib}Gi}}"
                    ));
                }
                Self::Memory { gib } => {
                    container.push(format!("resources: {{limits: {{memory: {gib}Gi}}}}"));
                }
                Self::Descriptors { count } => remarks.push(format!(
                    "# A pod has no field for descriptors: start its command with `ulimit -n {count}`."
                )),
            }
        }
        let container = (!container.is_empty())
            .then(|| format!("containers:\n  - {}", container.join("\n    ")));
        container.into_iter().chain(volumes).chain(remarks).collect::<Vec<_>>().join("\n")
    }
}
