kind: Pod
spec:
 containers:
 -
  name: a
  b: >+
   c