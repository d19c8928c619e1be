# Three replicas of a small model, each on one share of an NPU. They are no gang, so they need no label of a5-operator.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: embed
spec:
  replicas: 3
  selector:
    matchLabels: {app: embed}
  template:
    metadata:
      labels:
        app: embed
    spec:
      containers:
        - name: embed
          image: my-serving-image
          # The server must keep to A5_NPU_MEMORY_MIB, which is the memory of its share.
          command: [torchrun, serve.py, --memory-mib=$(A5_NPU_MEMORY_MIB)]
          resources:
            limits:
              huawei.com/npu.shared: 1
