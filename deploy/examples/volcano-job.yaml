# Volcano chooses the nodes, unless the chart's mindcluster.replaceVolcano is set. The task master has pod rank 0.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: train
spec:
  schedulerName: volcano
  tasks:
    - name: worker
      replicas: 2
      template: &pod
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
    - name: master
      replicas: 1
      template: *pod
