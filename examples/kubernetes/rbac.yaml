# All that the agents need. Put your jobs' names in resourceNames, and leave out the rules for the
# kinds of job that you do not run.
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
  # get and list: its own node and job, and how another pod has ended. delete: pods that are stuck.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  # On the job itself, get: whether it is suspended. patch: a copy of the embedded etcd's record,
  # and to keep bad nodes out of a PyTorchJob's templates.
  - apiGroups: [kubeflow.org]
    resources: [pytorchjobs]
    resourceNames: [quick-start, production]
    verbs: [get, patch]
  - apiGroups: [jobset.x-k8s.io]  # A TrainJob runs as a JobSet of the same name.
    resources: [jobsets]
    resourceNames: [train]
    verbs: [get, patch]
  - apiGroups: [batch]
    resources: [jobs]
    resourceNames: [indexed]
    verbs: [get, patch]
  # For a TrainJob, JobSet or Job. create: fence pods. patch: to release a pod on a dead node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch]
  # For a PyTorchJob, whose operator leaves only an event of a pod that was OOM-killed.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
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
