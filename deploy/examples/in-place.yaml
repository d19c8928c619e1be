# Two pods that restart in place. To show it, the second pod's command crashes in its first attempt.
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
      annotations:
        a5-operator.io/restart: in-place
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: python:3
          command:
            - sh
            - -c
            - |
              echo "Attempt $A5_ATTEMPT"
              if [ "$A5_ATTEMPT" = 0 ] && [ "$A5_POD_RANK" = 1 ]; then exit 1; fi
              exec sleep 3600
          resources:
            limits:
              huawei.com/npu: 8
