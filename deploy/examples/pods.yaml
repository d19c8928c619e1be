# Pods with no controller, joined by a group name and a count. The index is optional.
apiVersion: v1
kind: Pod
metadata:
  name: train-a
  labels:
    a5-operator.io/group: train
    a5-operator.io/managed: "true"
  annotations:
    a5-operator.io/pods: "2"
    a5-operator.io/index: "0"
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: my-training-image
      command: [torchrun, train.py]
      resources:
        limits:
          huawei.com/npu: 8
---
apiVersion: v1
kind: Pod
metadata:
  name: train-b
  labels:
    a5-operator.io/group: train
    a5-operator.io/managed: "true"
  annotations:
    a5-operator.io/pods: "2"
    a5-operator.io/index: "1"
spec:
  restartPolicy: Never
  containers:
    - name: train
      image: my-training-image
      command: [torchrun, train.py]
      resources:
        limits:
          huawei.com/npu: 8
