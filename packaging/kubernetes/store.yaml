# A store on every node, with a socket for each tenant. docs/kubernetes.md says how to use it.
apiVersion: v1
kind: Namespace
metadata:
  name: ebbtide
  labels:
    # The only level that allows a hostPath.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: ebbtide
  namespace: ebbtide
data:
  node.toml: |
    limit = "8GiB"

    [tenants.vision]
    socket = "/run/ebbtide/vision/store.sock"
    reserve = "2GiB"
    limit = "6GiB"
    uids = [1000]

    [tenants.speech]
    socket = "/run/ebbtide/speech/store.sock"
    reserve = "1GiB"
    uids = [1001]
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: ebbtide
  namespace: ebbtide
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: ebbtide
  # A restart ends every object on the node, so you choose when.
  updateStrategy:
    type: OnDelete
  template:
    metadata:
      labels:
        app.kubernetes.io/name: ebbtide
      annotations:
        ebbtide/shm: disabled
    spec:
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      # Accelerator nodes are usually tainted.
      tolerations:
      - operator: Exists
        effect: NoSchedule
      containers:
      - name: store
        image: ebbtide:0.1.0 # Build packaging/Dockerfile, and name your registry here.
        args: [serve, --config, /etc/ebbtide/node.toml]
        # Tenants pay for their own pages. A memory limit here would only cap how much stays warm.
        resources:
          requests:
            cpu: 100m
            memory: 128Mi
        securityContext:
          # Only because the kubelet creates the sockets' directory for root.
          runAsUser: 0
          allowPrivilegeEscalation: false
          capabilities:
            drop: [ALL]
          readOnlyRootFilesystem: true
          seccompProfile:
            type: RuntimeDefault
        readinessProbe:
          exec:
            command: [ebbtide, stats, --socket, /run/ebbtide/vision/store.sock]
        volumeMounts:
        - name: config
          mountPath: /etc/ebbtide
        - name: sockets
          mountPath: /run/ebbtide
      volumes:
      - name: config
        configMap:
          name: ebbtide
      - name: sockets
        hostPath:
          path: /run/ebbtide
          type: DirectoryOrCreate
