{{- include "a5.complete" . }}
{{- if .Values.trainer.runtimeImage }}
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: torch-npu
  labels:
    trainer.kubeflow.org/framework: torch
    {{- include "a5.labels" (dict "root" . "component" "runtime") | nindent 4 }}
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
                      image: {{ .Values.trainer.runtimeImage | quote }}
                      resources:
                        limits:
                          huawei.com/npu: 8
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: shm
                      emptyDir: {medium: Memory}
{{- end }}
