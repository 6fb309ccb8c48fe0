kind: Pod
spec:
  containers:
  - &a
    name: a
    resources: {limits: {memory: 1Gi}}
  - <<: *a
    ? name
    : b
  - {name: c, volumeMounts: &m []}
  - name: !!str d
    volumeMounts: *m
