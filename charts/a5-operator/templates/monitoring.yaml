{{- include "a5.complete" . }}
{{- define "a5.monitoringMetadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace }}
labels: {{- include "a5.labels" . | fromYaml | merge (deepCopy (.labels | default dict)) | toYaml | nindent 2 }}
{{- end }}
{{- $us := dict "root" . "component" "monitoring" "name" "a5-operator" }}

{{- with .Values.metrics.serviceMonitor }}{{ if .enabled }}
{{- $monitor := . }}
{{- range $component, $port := dict "operator" $.Values.operator.healthPort "agent" $.Values.agent.metricsPort }}
{{- if int $port }}
{{- $job := eq $component "agent" | ternary "a5-operator-agent" "a5-operator" }}
{{- $it := dict "root" $ "component" $component "name" (print $job "-metrics") }}
---
apiVersion: v1
kind: Service
metadata: {{- include "a5.monitoringMetadata" $it | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "a5.selector" $it | nindent 4 }}
  ports:
    - {name: metrics, port: {{ $port }}}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "a5.monitoringMetadata" (merge (dict "name" $job "labels" $monitor.labels) $it) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "a5.selector" $it | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $monitor.interval | default "30s" | quote }}
      {{- if eq $component "operator" }}
      # A job's namespace would otherwise be renamed to exported_namespace, and the operator's own take its place.
      honorLabels: true
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: {{ $job }}}
        {{- if eq $component "agent" }}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # An NPU's namespace is its holder's. The agent's own would push it aside, or stand in for a free NPU's.
        - {action: labeldrop, regex: namespace|pod|container}
        {{- end }}
{{- end }}
{{- end }}
{{- end }}{{ end }}

{{- with .Values.metrics.alerts }}{{ if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "a5.monitoringMetadata" (merge (dict "labels" .labels) $us) | nindent 2 }}
spec: {{- $.Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}{{ end }}

{{- with .Values.metrics.dashboard }}{{ if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "a5.monitoringMetadata" (merge (dict "name" "a5-operator-dashboard" "labels" .labels) $us) | nindent 2 }}
data:
  a5-operator.json: {{ $.Files.Get "files/dashboard.yaml" | fromYaml | toJson | quote }}
{{- end }}{{ end }}
