# Boxes have a namespace to themselves. Whoever may create pods in a namespace can read its
# secrets, so keep nothing else here.
apiVersion: v1
kind: Namespace
metadata:
  name: towline-boxes
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Nothing in and nothing out. The proxy that a box sees is on its own loopback, and its traffic
# travels to the gateway in the `exec` stream, which is not part of the pod network.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: no-network
  namespace: towline-boxes
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: run-boxes
  namespace: towline-boxes
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, delete, list, watch]
  - apiGroups: [""]
    resources: [pods/exec]
    # A WebSocket opens with a GET; newer API servers ask for `create` as well.
    verbs: [get, create]
  - apiGroups: [""]
    # Only events say why a pod is stuck.
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: run-boxes
  namespace: towline-boxes
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: run-boxes
subjects:
  - kind: ServiceAccount
    name: towline
    namespace: towline
