kind: Pod
spec: {containers: [{name: a, volumeMounts: ~}, {name: b, c:
  }], volumes: [
    {name: dshm}, # é
  ]}
...
--- {kind: Job, spec: {template: {spec: {containers: [name: a]}}}}
