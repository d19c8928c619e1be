# Two pods of eight NPUs. The Job must be Indexed, and without --join msrun would end before its workers do.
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
      containers:
        - name: train
          image: example.com/mindspore:1
          command:
            - msrun
            - --worker_num=$(A5_RANK_COUNT)
            - --local_worker_num=$(PET_NPROC_PER_NODE)
            - --node_rank=$(A5_POD_RANK)
            - --master_addr=$(A5_LEADER_ADDR)
            - --master_port=$(PET_MASTER_PORT)
            - --join=True
            - train.py
          resources:
            limits:
              huawei.com/npu: 8
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
