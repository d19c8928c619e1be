# The launcher has no NPUs, so it takes no rank. ssh drops the workers' variables, hence -x.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: train
spec:
  slotsPerWorker: 8
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launch
              image: my-training-image
              command: [mpirun, -x, RANK_TABLE_FILE=/user/serverid/devindex/config/hccl.json, python, train.py]
    Worker:
      replicas: 2
      template:
        metadata:
          labels:
            a5-operator.io/managed: "true"
        spec:
          containers:
            - name: train
              image: my-training-image
              command: [/usr/sbin/sshd, -De]
              resources:
                limits:
                  huawei.com/npu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory}
