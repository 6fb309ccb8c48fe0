# A KubeRay cluster (operator 1.1 or later) whose nodes give their idle memory back.
# The image needs Ray, and ebbtide's wheel or its static command.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ebbing
  annotations:
    # KubeRay then leaves each command alone, and puts its own `ray start` in a variable.
    ray.io/overwrite-container-cmd: "true"
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - &node
            name: ray
            image: example.com/ray-with-ebbtide:2.61.0
            command: [/bin/bash, -lc, --]
            args:
              - ulimit -n 65536; exec ebbtide run --ray -- bash -c "$KUBERAY_GEN_RAY_START_CMD"
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: workers
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          containers:
            - *node
