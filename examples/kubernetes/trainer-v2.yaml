# Kubeflow Trainer: a runtime for any number of jobs, and a job of two nodes with no etcd to set up.
# It needs rbac.yaml, an image from the Dockerfile, and a ReadWriteMany claim named checkpoints.
---
# create: fence pods, which keep the job off a bad node. patch: to release a pod on a dead node.
# With this Role, training code can run any pod in the namespace. Without it, the job has only its
# spares to replace a bad node with.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: resilient-fences
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: resilient-fences
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: resilient-fences
subjects:
  - kind: ServiceAccount
    name: resilient
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: resilient
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimitPerIndex: 1000  # The restart policy has the budget.
              maxFailedIndexes: 0
              # Only the job's verdict, or a mistake in its launch, ends an agent with 0, 1 or 2.
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1, 2]}
              successPolicy:
                rules:
                  - succeededCount: 1
              completionMode: Indexed
              template:
                spec:
                  serviceAccountName: resilient
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 45
                  containers:
                    - name: node
                      image: torchrun-resilient-example
                      volumeMounts:
                        - {name: checkpoints, mountPath: /checkpoints}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
                    - {name: shm, emptyDir: {medium: Memory}}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: {name: resilient, kind: TrainingRuntime}
  trainer:
    numNodes: 2  # For spares, raise this and pass the gang's size as --nnodes.
    numProcPerNode: 8
    command: [resilient, run, /workspace/train.py, --checkpoint-dir, /checkpoints]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
