# One rack of 32 NPUs, which is a team's whole share. Create it twice in one namespace to borrow the other team's.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: train-
  labels:
    kueue.x-k8s.io/queue-name: npus
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 0
  template:
    metadata:
      labels:
        a5-operator.io/managed: "true"
      annotations:
        a5-operator.io/rack-block: "32"
        a5-operator.io/repair: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: busybox
          command: [sh, -c, 'test -s "$RANK_TABLE_FILE" && exec sleep 3600']
          resources:
            limits:
              huawei.com/npu: 8
