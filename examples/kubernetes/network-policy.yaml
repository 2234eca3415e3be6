# A job's pods accept connections only from each other. The job's key guards the agents' ports, but
# the workers' TCPStore, gloo and NCCL have no authentication.
# Keep the policy for your kind of job, and put the job's name in its three places.
# The cluster's network plugin must enforce policies. They do not cover hostNetwork or RDMA.
---
# A TrainJob or a JobSet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: train
spec:
  podSelector:
    matchLabels: {jobset.sigs.k8s.io/jobset-name: train}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {jobset.sigs.k8s.io/jobset-name: train}
---
# An indexed Job.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: indexed
spec:
  podSelector:
    matchLabels: {batch.kubernetes.io/job-name: indexed}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {batch.kubernetes.io/job-name: indexed}
---
# A PyTorchJob.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: quick-start
spec:
  podSelector:
    matchLabels: {training.kubeflow.org/job-name: quick-start}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {training.kubeflow.org/job-name: quick-start}
---
# A PyTorchJob with an external etcd. Connections from the pods are not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: production
spec:
  podSelector:
    matchLabels: {training.kubeflow.org/job-name: production}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {training.kubeflow.org/job-name: production}
