# Two Jobs of two pods, which are one gang of four.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: train
spec:
  replicatedJobs:
    - name: workers
      replicas: 2
      template:
        spec:
          completions: 2
          parallelism: 2
          backoffLimit: 0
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
