# Made once for the cluster, after Kubeflow Trainer is installed. job.yaml uses it.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-npu
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels:
                    a5-operator.io/managed: "true"
                spec:
                  restartPolicy: Never
                  containers:
                    - name: node
                      image: my-training-image
                      resources:
                        limits:
                          huawei.com/npu: 8
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shm
                      emptyDir: {medium: Memory}
