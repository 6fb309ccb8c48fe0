- id: ebbtide-k8s-check
  name: Kubernetes workloads have a usable /dev/shm
  entry: ebbtide k8s check
  language: python
  types_or: [yaml, json]
  # A Helm chart's templates are not YAML until they are rendered, and these have comments.
  exclude: (^|/)(templates/|\.vscode/|\.devcontainer/|[jt]sconfig[^/]*\.json$)
