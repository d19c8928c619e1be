# A job that fails, to try `a5ctl diagnose` on. One pod runs out of NPU memory, and the other then times out.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 0
  template:
    metadata:
      labels:
        a5-operator.io/managed: "true"
    spec:
      restartPolicy: Never
      containers:
        - name: train
          image: busybox
          command:
            - sh
            - -c
            - |
              if [ "$A5_POD_RANK" = 1 ]; then
                echo "RuntimeError: NPU out of memory. Tried to allocate 2.00 GiB"
              else
                echo "EI0002: The wait execution of the Notify register times out."
              fi
              exit 1
          resources:
            limits:
              huawei.com/npu: 8
