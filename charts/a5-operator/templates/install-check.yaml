{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "install-check" }}
{{- if and .Values.installCheck.enabled (gt (int .Values.operator.replicas) 0) }}
apiVersion: batch/v1
kind: Job
metadata:
  name: a5-operator-install-check
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade,post-rollback
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
    helm.sh/hook-output-log-policy: hook-failed
spec:
  backoffLimit: 0
  # A failed one is left for its log, and Helm would not remove it on uninstall.
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "a5.labels" $us | nindent 8 }}
    spec:
      {{- include "a5.unprivilegedPod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: check
          {{- include "a5.unprivilegedContainer" . | nindent 10 }}
          command: [a5ctl, await-webhook]
          args: [--namespace={{ .Release.Namespace }}, --seconds={{ .Values.installCheck.seconds }}]
          resources:
            requests: {cpu: 10m, memory: 64Mi}
{{- end }}
