# Two prefill and two decode instances. Each is a gang of its own, and the service label keeps all four close.
# Point your router at prefill-N.prefill:8000 and decode-N.decode:8000.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: prefill
  labels:
    a5-operator.io/service: chat
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 1
    workerTemplate:
      metadata:
        labels:
          a5-operator.io/managed: "true"
        annotations:
          a5-operator.io/rank-table: file
          a5-operator.io/repair: "true"
      spec:
        containers:
          - name: vllm
            image: example.com/vllm-ascend:latest
            command: [vllm, serve, /models/my-model, --port=8000, --tensor-parallel-size=8, --kv-transfer-config]
            args:
              - >-
                {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer", "kv_port": "30000",
                "kv_connector_extra_config":
                {"prefill": {"dp_size": 1, "tp_size": 8}, "decode": {"dp_size": 1, "tp_size": 8}}}
            env:
              - {name: HCCL_IF_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources:
              limits:
                huawei.com/npu: 8
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
              - {name: models, mountPath: /models, readOnly: true}
        volumes:
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: models, hostPath: {path: /mnt/models}}
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: decode
  labels:
    a5-operator.io/service: chat
spec:
  replicas: 2
  leaderWorkerTemplate:
    size: 1
    workerTemplate:
      metadata:
        labels:
          a5-operator.io/managed: "true"
        annotations:
          a5-operator.io/rank-table: file
          a5-operator.io/repair: "true"
      spec:
        containers:
          - name: vllm
            image: example.com/vllm-ascend:latest
            command: [vllm, serve, /models/my-model, --port=8000, --tensor-parallel-size=8, --kv-transfer-config]
            args:
              - >-
                {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_consumer", "kv_port": "30000",
                "kv_connector_extra_config":
                {"prefill": {"dp_size": 1, "tp_size": 8}, "decode": {"dp_size": 1, "tp_size": 8}}}
            env:
              - {name: HCCL_IF_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            readinessProbe:
              httpGet: {path: /health, port: 8000}
            resources:
              limits:
                huawei.com/npu: 8
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
              - {name: models, mountPath: /models, readOnly: true}
        volumes:
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: models, hostPath: {path: /mnt/models}}
