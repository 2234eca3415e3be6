# Kubeflow Trainer v2. Its templates cannot be changed, so bad nodes are replaced by spares alone.
# It needs etcd.yaml, an image from the Dockerfile, and a claim named checkpoints.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: resilient
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 5  # four seats (--nnodes, below) and a spare
    torch:
      numProcPerNode: auto
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 1000  # The restart policy has the budget.
              podFailurePolicy:
                rules:
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [1]}
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 45
                  containers:
                    - name: node
                      image: torchrun-resilient-example
                      command:
                        - resilient
                        - run
                        - --nnodes=4
                        - --rdzv-backend=etcd
                        - --rdzv-endpoint=etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379
                        - --rdzv-id=$(JOB_NAME)
                        - --rdzv-conf=submission=$(JOB_UID)
                        - /workspace/train.py
                        - --checkpoint-dir=/checkpoints
                      env:
                        - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                        - name: JOB_NAME
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}
                        - name: JOB_UID
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
                      resources:
                        limits: {nvidia.com/gpu: 8}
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
  name: with-spares
spec:
  runtimeRef: {name: resilient, kind: TrainingRuntime}
  trainer: {}  # Without this key, Trainer sets none of torchrun's variables.
