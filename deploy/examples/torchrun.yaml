# Two pods of eight NPUs. torchrun reads the PET_ variables that the operator sets, so it needs no flags.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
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
          image: example.com/torch-npu:1
          command: [torchrun, train.py]
          resources:
            limits:
              huawei.com/npu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
