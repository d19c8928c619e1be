# One gang of two pods. Without the annotation, each replica would be a job of its own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: train
spec:
  replicas: 2
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: train}
  template:
    metadata:
      labels:
        app: train
        a5-operator.io/managed: "true"
      annotations:
        a5-operator.io/pods: "2"
    spec:
      containers:
        - name: train
          image: my-training-image
          command: [torchrun, train.py]
          resources:
            limits:
              huawei.com/npu: 8
