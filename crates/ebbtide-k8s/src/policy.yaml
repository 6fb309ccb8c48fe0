# Gives new pods a memory-backed /dev/shm, in the namespaces that ask for it:
#   kubectl label namespace NAME $SWITCH=enabled
apiVersion: admissionregistration.k8s.io/$VERSION
kind: MutatingAdmissionPolicy
metadata:
  name: ebbtide-shm
spec:
  # A fault here must not keep pods from starting.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      resources: [pods]
      # A pod's volumes cannot change later, so matching UPDATE would make updates fail.
      operations: [CREATE]
  matchConditions:
  - name: has-not-opted-out
    expression: >-
      object.metadata.?annotations[?'$SWITCH'].orValue('enabled') == 'enabled'
  - name: is-not-the-mirror-of-a-static-pod
    expression: >-
      !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
  - name: has-no-host-ipc
    expression: >-
      !object.spec.?hostIPC.orValue(false)
  - name: is-not-for-windows
    expression: >-
      object.spec.?os.?name.orValue('') != 'windows' &&
      !($ON_WINDOWS)
  - name: does-not-use-mps
    expression: >-
      object.metadata.?annotations[?'$SWITCH'].hasValue() ||
      !($ON_MPS) &&
      ![dyn(object.spec.containers), dyn(object.spec.?initContainers.orValue([]))].exists(list,
        list.exists(c,
          c.?env.orValue([]).exists(v, v.name.startsWith('CUDA_MPS_')) ||
          c.?resources.?limits.orValue({}).exists(name,
            name.startsWith('nvidia.com/') && name.endsWith('.shared')) &&
          object.spec.?nodeSelector[?'nvidia.com/gpu.sharing-strategy'].orValue('') != 'time-slicing'))
  variables:
  - name: containers
    expression: >-
      {'containers': dyn(object.spec.containers),
       'initContainers': dyn(object.spec.?initContainers.orValue([]))}
  # The containers that lack the mount: where each is, and whether it has others.
  - name: lackingByList
    expression: >-
      ['containers', 'initContainers'].map(list, variables.containers[list].transformList(i, c,
        $IS_CHOSEN &&
        !c.?volumeMounts.orValue([]).exists(m, m.mountPath.contains('shm') &&
          (m.mountPath + '/').matches(r'$SHM_PATH')),
        {'path': dyn('/spec/' + list + '/' + string(i) + '/volumeMounts'),
         'hasMounts': dyn(has(c.volumeMounts))}))
  # A native sidecar only follows the main containers, unless it was asked for by name.
  - name: lacking
    expression: >-
      size(variables.lackingByList[0]) > 0 || $ARE_NAMED
        ? variables.lackingByList[0] + variables.lackingByList[1]
        : []
  - name: namesakes
    expression: >-
      object.spec.?volumes.orValue([]).filter(v, v.name.startsWith('dshm'))
  # The first of dshm, dshm-2 and so on that is a memory volume, or is free.
  - name: name
    expression: >-
      (['dshm'] + variables.namesakes.transformList(i, v, 'dshm-' + string(i + 2)))
        .filter(name, variables.namesakes.all(v,
          v.name != name || v.?emptyDir.?medium.orValue('') == 'Memory'))[0]
  - name: mount
    expression: >-
      {'name': dyn(variables.name), 'mountPath': dyn('/dev/shm')}
  - name: volume
    expression: >-
      {'name': dyn(variables.name), 'emptyDir': dyn($SOURCE)}
  # JSON patches, since an ApplyConfiguration fails on a pod that repeats a variable or a port.
  mutations:
  - patchType: JSONPatch
    jsonPatch:
      expression: >-
        variables.lacking.map(c, c.hasMounts
          ? JSONPatch{op: 'add', path: c.path + '/-', value: variables.mount}
          : JSONPatch{op: 'add', path: c.path, value: [variables.mount]}) +
        (size(variables.lacking) == 0 || variables.namesakes.exists(v, v.name == variables.name)
          ? []
          : has(object.spec.volumes)
            ? [JSONPatch{op: 'add', path: '/spec/volumes/-', value: variables.volume}]
            : [JSONPatch{op: 'add', path: '/spec/volumes', value: [variables.volume]}])
---
apiVersion: admissionregistration.k8s.io/$VERSION
kind: MutatingAdmissionPolicyBinding
metadata:
  name: ebbtide-shm
spec:
  policyName: ebbtide-shm
  matchResources:
    namespaceSelector:
      matchLabels:
        $SWITCH: enabled
