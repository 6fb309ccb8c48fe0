# A post-renderer for Helm 4. It needs `ebbtide` on PATH.
#   helm plugin install packaging/helm
#   helm install NAME CHART --post-renderer ebbtide
apiVersion: v1
type: postrenderer/v1
name: ebbtide
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
  - command: ebbtide
    args: [k8s, patch]
