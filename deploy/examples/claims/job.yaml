# A Job whose pods each get 8 NPUs of one mesh through a ResourceClaim. It needs nodes that use DRA.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: train-npus
spec:
  spec:
    devices:
      requests:
        - name: npus
          exactly:
            deviceClassName: npu.huawei.com
            count: 8
      constraints:
        - matchAttribute: a5-operator.io/mesh
---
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
      resourceClaims:
        - name: npus
          resourceClaimTemplateName: train-npus
      containers:
        - name: train
          image: my-training-image
          command: [torchrun, train.py]
          resources:
            claims:
              - name: npus
