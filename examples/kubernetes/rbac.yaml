# All that the provider `kubernetes` needs. Put your jobs' names in resourceNames.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: resilient
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: resilient
rules:
  # get: its own node, and its job's UID. list and delete: pods that are stuck.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  # To keep bad nodes out of the pod templates.
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    resourceNames: [quick-start, production]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: resilient
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: resilient
subjects:
  - kind: ServiceAccount
    name: resilient
