# Two nodes, with no operator and no etcd to set up. A JobSet takes the same spec as its template.
# See docs/how-to/kubernetes.md.
# It needs rbac.yaml, an image from the Dockerfile, and a ReadWriteMany claim named checkpoints.
---
# The agents create fence pods to keep the job off a bad node, and patch a pod to release it from a
# dead node. With this Role, training code can run any pod in the namespace. Without the Role, only
# spares can replace a bad node.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: indexed-fences
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: indexed-fences
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: indexed-fences
subjects:
  - kind: ServiceAccount
    name: resilient
---
apiVersion: v1
kind: Service
metadata:
  name: indexed
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: indexed}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: indexed
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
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
  template:
    spec:
      subdomain: indexed
      serviceAccountName: resilient
      restartPolicy: Never
      terminationGracePeriodSeconds: 45
      containers:
        - name: node
          image: torchrun-resilient-example
          command: [resilient, run, /workspace/train.py, --checkpoint-dir, /checkpoints]
          env:
            - {name: PET_NNODES, value: "2"}  # the pods that train; any others are spares
            - {name: PET_NPROC_PER_NODE, value: "8"}
            - {name: PET_MASTER_ADDR, value: indexed-0.indexed}
            - {name: PET_MASTER_PORT, value: "29500"}
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
        - {name: shm, emptyDir: {medium: Memory}}
