# Each replica is a gang of two hosts. Ray's autoscaler adds replicas when tasks ask for more of the resource NPU.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: pool
spec:
  enableInTreeAutoscaling: true
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        containers:
          - name: ray
            image: example.com/ray:latest
            resources:
              limits:
                cpu: 4
  workerGroupSpecs:
    - groupName: npu
      rayStartParams: {}
      numOfHosts: 2
      replicas: 1
      minReplicas: 1
      maxReplicas: 4
      resources:
        NPU: "8" # The autoscaler reads only this.
      template:
        metadata:
          labels:
            a5-operator.io/managed: "true"
        spec:
          containers:
            - name: ray
              image: example.com/ray:latest
              resources:
                limits:
                  cpu: 16
                  huawei.com/npu: 8
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - {name: shm, emptyDir: {medium: Memory}}
