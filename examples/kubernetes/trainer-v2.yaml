# Kubeflow Trainer: a runtime for any number of jobs, and a job of two nodes with no etcd to set up.
# It needs rbac.yaml, an image from the Dockerfile, and a ReadWriteMany claim named checkpoints.
---
# The agents create fence pods to keep the job off a bad node, and patch a pod to release it from a
# dead node. With this Role, training code can run any pod in the namespace. Without the Role, only
# spares can replace a bad node.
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
              backoffLimitPerIndex: 1000  # The agents enforce their own restart budget.
              maxFailedIndexes: 0
              # Exit code 1 is a failed job, and 2 a mistake in the launch. Others replace the pod.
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
    numNodes: 2  # For spares, raise this and pass the number that train as --nnodes.
    numProcPerNode: 8
    command: [resilient, run, /workspace/train.py, --checkpoint-dir, /checkpoints]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8}
