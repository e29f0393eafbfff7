# The router may list and watch the pods of its own namespace, and nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: warmroute
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: warmroute
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: warmroute
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: warmroute
subjects:
  - kind: ServiceAccount
    name: warmroute
