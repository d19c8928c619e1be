# Two independent replicas, each with a table of its own four NPUs. They scale and roll as usual.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: serve
spec:
  replicas: 2
  selector:
    matchLabels: {app: serve}
  template:
    metadata:
      labels:
        app: serve
        a5-operator.io/managed: "true"
    spec:
      containers:
        - name: serve
          image: my-serving-image
          command: [torchrun, serve.py]
          resources:
            limits:
              huawei.com/npu: 4
