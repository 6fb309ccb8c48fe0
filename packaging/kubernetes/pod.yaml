# A job that uses its node's store, as the tenant `vision` of store.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: train
spec:
  restartPolicy: Never
  securityContext:
    runAsUser: 1000 # One of the tenant's uids.
  containers:
  - name: train
    image: example.com/train:1 # Yours, with the ebbtide package installed.
    command: [ebbtide, run, --, python, train.py]
    env:
    - name: EBBTIDE_SOCKET
      value: /run/ebbtide/store.sock
    resources:
      limits:
        memory: 16Gi # What this pod puts in the store counts against it.
    volumeMounts:
    - name: store
      mountPath: /run/ebbtide
      readOnly: true # It can still connect, but cannot replace the socket.
    - name: dshm
      mountPath: /dev/shm
  volumes:
  - name: store
    hostPath:
      # The directory, since a restart replaces the socket. The pod waits until it is there.
      path: /run/ebbtide/vision
      type: Directory
  # For NCCL and whatever else uses /dev/shm itself. The store does not.
  - name: dshm
    emptyDir:
      medium: Memory
