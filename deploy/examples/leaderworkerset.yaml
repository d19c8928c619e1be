# Two groups of two pods. Each group is a gang with its own table.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: serve
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      metadata:
        labels:
          a5-operator.io/managed: "true"
      spec:
        containers:
          - name: serve
            image: my-serving-image
            command: [torchrun, serve.py]
            resources:
              limits:
                huawei.com/npu: 8
