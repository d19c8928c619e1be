# The Master is pod rank 0. Every role with NPUs needs the label.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: train
spec:
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      template: &pod
        metadata:
          labels:
            a5-operator.io/managed: "true"
        spec:
          containers:
            - name: pytorch
              image: my-training-image
              command: [torchrun, train.py]
              resources:
                limits:
                  huawei.com/npu: 8
    Worker:
      replicas: 2
      template: *pod
