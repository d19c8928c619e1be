# A Job that is not Indexed. The operator hands out the ranks, and torchrun needs no flags.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        a5-operator.io/managed: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command: [torchrun, train.py]
          resources:
            limits:
              huawei.com/npu: 8
