# What the agents of every kind of job need. Your training code has these permissions too.
# Put your jobs' names in resourceNames, and leave out the names and kinds that you do not run.
# The right to create fence pods is a separate Role, in trainer-v2.yaml and indexed-job.yaml.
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
  # On the job itself, get: whether it is suspended. patch: where the job's key is, a copy of the
  # embedded etcd's record, and to keep bad nodes out of a PyTorchJob's templates.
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
  # The job's key, in the Secret JOB-resilient-key. Without these two rules, the key is kept in an
  # annotation on the job.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames:
      - quick-start-resilient-key
      - production-resilient-key
      - train-resilient-key
      - indexed-resilient-key
    verbs: [get]
  # Kubernetes cannot limit create by name. Under a name above that no job is using, a pod could
  # have the token of another service account issued, and read it. So list only jobs that you run.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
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
