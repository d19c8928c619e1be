# MindCluster's kind of job: a master and three workers of eight NPUs each. Needs the chart value ascendJob.enabled.
apiVersion: mindxdl.gitee.com/v1
kind: AscendJob
metadata:
  name: train
  labels:
    framework: pytorch
    fault-retry-times: "2"
spec:
  runPolicy:
    cleanPodPolicy: Running
  replicaSpecs:
    Master:
      template: &pod
        spec:
          containers:
            - name: ascend
              image: my-training-image
              command: [sh, -c, 'echo "pod $RANK meets at $MASTER_ADDR:$MASTER_PORT"; sha256sum "$RANK_TABLE_FILE"']
              resources:
                limits:
                  huawei.com/npu: 8
    Worker:
      replicas: 3
      template: *pod
