# A PyTorchJob on two nodes. The Master's agent starts an embedded etcd, so there is none to set up.
# It needs rbac.yaml, an image from the Dockerfile, and a ReadWriteMany claim named checkpoints.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: quick-start
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master: &replica
      replicas: 1
      restartPolicy: ExitCode  # OnFailure would stay on the broken node
      template:
        spec:
          serviceAccountName: resilient
          terminationGracePeriodSeconds: 45
          containers:
            - name: pytorch
              image: torchrun-resilient-example
              command: [resilient, run, /workspace/train.py, --checkpoint-dir, /checkpoints]
              resources:
                limits: {nvidia.com/gpu: 8}
              volumeMounts:
                - {name: checkpoints, mountPath: /checkpoints}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: checkpoints, persistentVolumeClaim: {claimName: checkpoints}}
            - {name: shm, emptyDir: {medium: Memory}}
    Worker: *replica
