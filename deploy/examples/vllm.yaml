# vLLM on two nodes: each runs one data-parallel engine over its 8 NPUs, and the leader serves the API.
apiVersion: v1
kind: Service
metadata:
  name: vllm-api
spec:
  selector: {leaderworkerset.sigs.k8s.io/name: vllm, leaderworkerset.sigs.k8s.io/worker-index: "0"}
  ports: [{port: 8000}]
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: vllm
spec:
  replicas: 1
  leaderWorkerTemplate:
    size: 2
    workerTemplate:
      metadata:
        labels:
          a5-operator.io/managed: "true"
        annotations:
          a5-operator.io/rank-table: file # vLLM numbers its ranks itself, so it must not get RANK_TABLE_FILE.
          a5-operator.io/repair: "true"
      spec:
        containers:
          - name: vllm
            image: example.com/vllm-ascend:latest
            command: [bash, -c]
            args:
              - |
                until leader=$(getent hosts "$LWS_LEADER_ADDRESS"); do sleep 1; done
                [ "$A5_POD_RANK" = 0 ] || follow="--headless --data-parallel-start-rank $A5_POD_RANK"
                exec vllm serve /models/my-model --port 8000 --tensor-parallel-size 8 --enable-expert-parallel \
                  --data-parallel-size "$PET_NNODES" --data-parallel-size-local 1 \
                  --data-parallel-address "${leader%% *}" --data-parallel-rpc-port 13345 $follow
            env:
              - {name: HCCL_IF_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: GLOO_SOCKET_IFNAME, value: eth0}
            resources:
              limits:
                huawei.com/npu: 8
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
              - {name: models, mountPath: /models, readOnly: true}
        volumes:
          - {name: shm, emptyDir: {medium: Memory}}
          - {name: models, hostPath: {path: /mnt/models}}
