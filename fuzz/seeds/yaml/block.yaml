kind: Pod
spec:
  volumes: # none
  containers:
  - name: a
    volumeMounts:
      - {name: b, mountPath: /c}
    # more
  - name: "d"
    args:
    - |
      e

