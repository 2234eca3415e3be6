# A PyTorchJob that trains on four nodes, with a spare, a restart policy and an external etcd.
# It needs rbac.yaml, etcd.yaml, an image from the Dockerfile, and a claim named checkpoints.
apiVersion: v1
kind: ConfigMap
metadata:
  name: restart-policy
data:
  policy.yaml: |
    max_restarts: 10
    max_repeats: 3
    timeouts:
      stop_grace: 90s
    health_check: [resilient, check-gpus]
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: production
spec:
  nprocPerNode: "8"
  elasticPolicy:
    minReplicas: 4  # the number of pods that train
    maxReplicas: 4
    rdzvBackend: etcd
  pytorchReplicaSpecs:
    Worker:
      replicas: 5  # pods beyond minReplicas are spares
      restartPolicy: ExitCode
      template:
        spec:
          serviceAccountName: resilient
          terminationGracePeriodSeconds: 120  # above the policy's stop_grace
          containers:
            - name: pytorch
              image: torchrun-resilient-example
              command:
                - resilient
                - run
                - --rdzv-endpoint=etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379
                - --restart-policy=/etc/resilient/policy.yaml
                - /workspace/train.py
                - --checkpoint-dir=/checkpoints
              env:
                - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
                - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
                - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: policy, mountPath: /etc/resilient}
                - {name: checkpoints, mountPath: /checkpoints}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: policy, configMap: {name: restart-policy}}
            - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
            - {name: shm, emptyDir: {medium: Memory}}
