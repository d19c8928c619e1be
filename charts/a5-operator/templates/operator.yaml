{{- $us := dict "root" . "component" "operator" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  # There is no leader election, so there must never be two.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "a5.selector" $us | nindent 6 }}
  template:
    metadata:
      labels: {{- include "a5.labels" $us | nindent 8 }}
    spec:
      serviceAccountName: a5-operator
      priorityClassName: system-cluster-critical
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.operator.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.operator.tolerations | nindent 8 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: operator
          {{- include "a5.image" . | nindent 10 }}
          command: [a5ctl, operator]
          args:
            - --address=$(POD_IP)
            - --webhook-port={{ .Values.operator.webhookPort }}
            - --health-port={{ .Values.operator.healthPort }}
            - --bind-seconds={{ .Values.operator.bindSeconds }}
            {{- /* An upgrade with --reuse-values lacks these, and the flags have the same defaults. */}}
            {{- range $value, $flag := dict "nodeLostSeconds" "node-lost-seconds" "maxFailedPercent" "max-failed-percent" "spareNodesPerRack" "spare-nodes" }}
            {{- if hasKey $.Values.operator $value }}
            - --{{ $flag }}={{ get $.Values.operator $value }}
            {{- end }}
            {{- end }}
            {{- if (.Values.networkProbes).enabled }}
            - --probe-seconds={{ .Values.networkProbes.periodSeconds | default 10 }}
            {{- end }}
            - --certificates=/etc/a5-operator/tls
            {{- if (.Values.mindcluster).enabled }}
            - --mindcluster
            {{- end }}
            {{- if (.Values.mindcluster).replaceVolcano }}
            - --replace-volcano
            {{- end }}
            {{- if (.Values.ascendJob).enabled }}
            - --ascend-job
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: webhook, containerPort: {{ .Values.operator.webhookPort }}}
            - {name: health, containerPort: {{ .Values.operator.healthPort }}}
          readinessProbe:
            tcpSocket: {port: webhook}
            periodSeconds: 2
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          resources: {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tls, mountPath: /etc/a5-operator/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: a5-operator-tls}
