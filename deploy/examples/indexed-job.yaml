# Four pods of eight NPUs. Each starts with the job's checked rank table at $RANK_TABLE_FILE.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  template:
    metadata:
      labels:
        a5-operator.io/managed: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: my-training-image
          command: [sh, -c, 'echo "ranks from $A5_FIRST_RANK of $A5_RANK_COUNT"; sha256sum "$RANK_TABLE_FILE"']
          resources:
            limits:
              huawei.com/npu: 8
