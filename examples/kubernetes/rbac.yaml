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
  # An agent reads pods to find its own node and job, and to learn how another pod has ended.
  # It deletes pods that are lost or stuck.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, delete]
  # An agent reads its job to see whether the job is suspended. It patches the job to note where the
  # job key is, to keep a copy of the embedded etcd's record, and to keep a PyTorchJob off bad nodes.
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
  # Kubernetes cannot limit create by name. A pod could create a token Secret for another service
  # account under a name above that no job is using, and read it. So list only jobs that you run.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # A PyTorchJob's operator deletes an OOM-killed pod at once, and leaves only an event.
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
