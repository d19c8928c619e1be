{{- define "a5.selector" -}}
app.kubernetes.io/name: a5-operator
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{- define "a5.labels" -}}
{{ include "a5.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "a5.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "a5.agentConfig" -}}
{{- $config := pick .Values.agent "driver" "stateDirectory" "pollSeconds" "holdSeconds" "driverMounts" "driverLibraries" }}
{{- $_ := set $config "networkProbes" ((.Values.networkProbes).enabled | default false) }}
{{- $_ = set $config "health" (.Values.health | default dict) }}
{{- set $config "roce" .Values.roce | toYaml }}
{{- end }}

{{/* A service account and what it may do in the whole cluster. */}}
{{- define "a5.access" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "a5.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .name }}
  labels: {{- include "a5.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .name }}
  labels: {{- include "a5.labels" . | nindent 4 }}
{{- end }}

{{- define "a5.webhookClient" -}}
sideEffects: None
admissionReviewVersions: [v1]
clientConfig:
  caBundle: {{ index .tls "ca.crt" }}
  service:
    name: a5-operator
    namespace: {{ .root.Release.Namespace }}
    port: {{ .root.Values.operator.webhookPort }}
    path: {{ .path }}
{{- end }}
