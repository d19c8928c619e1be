{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "operator" }}
{{- $operator := .Values.operator }}
{{- if eq (toString $operator.webhookPort) (toString $operator.healthPort) }}
{{- fail "operator.webhookPort and operator.healthPort are the same: change one of them" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "a5.selector" $us | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "a5.labels" $us | nindent 8 }}
        a5-operator.io/elects: "true"
    spec:
      {{- include "a5.unprivilegedPod" . | nindent 6 }}
      priorityClassName: system-cluster-critical
      affinity:
        {{- with $operator.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "a5.selector" $us | nindent 20 }}
        {{- end }}
      containers:
        - name: operator
          {{- include "a5.unprivilegedContainer" . | nindent 10 }}
          command: [a5ctl, operator]
          args:
            - --address=$(POD_IP)
            - --pod=$(POD_NAME)
            - --namespace={{ .Release.Namespace }}
            - --webhook-port={{ $operator.webhookPort }}
            - --health-port={{ $operator.healthPort }}
            - --lease-seconds={{ $operator.leaseSeconds }}
            - --certificates=/etc/a5-operator/tls
            {{- if .Values.certManager.enabled }}
            - --certificate-secret={{ include "a5.webhookSecret" . }}
            {{- else }}
            - --certificate-days={{ $operator.certificateDays }}
            {{- end }}
            - --bind-seconds={{ $operator.bindSeconds }}
            - --reservation-seconds={{ $operator.reservationSeconds | int }}
            - --node-lost-seconds={{ $operator.nodeLostSeconds }}
            - --max-failed-percent={{ $operator.maxFailedPercent }}
            - --spare-nodes={{ $operator.spareNodesPerRack }}
            {{- if $operator.preemption }}
            - --preemption
            {{- end }}
            {{- if .Values.networkProbes.enabled }}
            - --probe-seconds={{ .Values.networkProbes.periodSeconds | default 10 }}
            {{- end }}
            {{- if .Values.dra.enabled }}
            - --dra
            {{- end }}
            {{- if .Values.mindcluster.enabled }}
            - --mindcluster
            {{- end }}
            {{- if .Values.mindcluster.replaceVolcano }}
            - --replace-volcano
            {{- end }}
            {{- if .Values.ascendJob.enabled }}
            - --ascend-job
            {{- end }}
            {{- include "a5.logFlags" . | nindent 12 }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: webhook, containerPort: {{ $operator.webhookPort }}}
            - {name: health, containerPort: {{ $operator.healthPort }}}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 10
          lifecycle:
            # The webhook goes on answering until the Service has dropped this pod.
            preStop: {sleep: {seconds: 3}}
          resources: {{- toYaml $operator.resources | nindent 12 }}
          volumeMounts:
            - {name: certificate, mountPath: /etc/a5-operator/tls}
      volumes:
        - name: certificate
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
{{- if and $operator.podDisruptionBudget (gt (int $operator.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "a5.selector" $us | nindent 6 }}
{{- end }}
