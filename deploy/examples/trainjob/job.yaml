# Two pods of 8 NPUs in one rack, with a process on each NPU. It needs runtime.yaml.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
  annotations:
    a5-operator.io/rack-block: "16"
    a5-operator.io/repair: "true"
spec:
  runtimeRef:
    name: torch-npu
  trainer:
    numNodes: 2
    image: my-training-image
    command: [torchrun, train.py]
