{{/* An upgrade with --reuse-values lacks the values that are new. Those that may be set to null stay absent. */}}
{{- define "a5.complete" -}}
{{- $optional := list "nodeSelector" "tolerations" "resources" "driverMounts" "driverLibraries" }}
{{- $all := .Files.Get "files/defaults.json" | fromJson }}
{{- range $section, $defaults := $all }}
  {{- if not (hasKey $.Values $section) }}
    {{- $_ := set $.Values $section $defaults }}
  {{- else if kindIs "map" $defaults }}
    {{- range $key, $default := $defaults }}
      {{- if not (or (hasKey (get $.Values $section) $key) (has $key $optional)) }}
        {{- $_ := set (get $.Values $section) $key $default }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}
{{- /* It also keeps the default lists of an earlier chart, whose digests these are. */}}
{{- range $key, $digest := dict "driverMounts" "255e716e7defb872" "driverLibraries" "4099a99f227b8ba0" }}
  {{- if get $.Values.agent $key | join " " | sha256sum | hasPrefix $digest }}
    {{- $_ := set $.Values.agent $key (get $all.agent $key) }}
  {{- end }}
{{- end }}
{{- if eq (toJson $.Values.agent.tolerations) `[{"key":"huawei.com/npu","operator":"Exists"}]` }}
  {{- $_ := set $.Values.agent "tolerations" $all.agent.tolerations }}
  {{- $_ := set $.Values.agent "tolerationsWereReplaced" true }}
{{- end }}
{{- end }}

{{/* Not empty if hot resets are on. The schema leaves `health` to the agent, which takes all these spellings. */}}
{{- define "a5.hotReset" -}}
{{- $section := get (.Values.health | default dict) "hotReset" }}
{{- if kindIs "map" $section }}
  {{- range $key, $value := $section }}
    {{- if and (eq (trim $key | lower) "enabled") (has (toString $value | trim | lower) (list "true" "t" "yes" "y" "on" "1")) }}on{{ end }}
  {{- end }}
{{- end }}
{{- end }}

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
{{- $name := list (trimSuffix "/" .Values.image.registry) .Values.image.repository | compact | join "/" }}
{{- $tagged := printf "%s:%s" $name (.Values.image.tag | default .Chart.AppVersion | toString) -}}
image: {{ list $tagged .Values.image.digest | compact | join "@" | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "a5.agentConfig" -}}
{{- $config := pick .Values.agent "driver" "stateDirectory" "pollSeconds" "holdSeconds" "metricsPort" "driverMounts" "driverLibraries" }}
{{- $_ := set $config "networkProbes" .Values.networkProbes.enabled }}
{{- $_ = set $config "health" .Values.health }}
{{- if .Values.dra.enabled }}
  {{- $_ = set $config "dra" (merge (pick .Values.dra "default" "runtimeHasCDI") (pick .Values.agent "kubeletRoot")) }}
{{- end }}
{{- if .Values.sharing.enabled }}{{ $_ = set $config "sharing" (omit .Values.sharing "enabled") }}{{ end }}
{{- if .Values.simulate.product }}
  {{- if not (has .Values.agent.driver (list "auto" "simulated")) }}
    {{- fail "simulate.product and agent.driver contradict each other: leave one of them out" }}
  {{- end }}
  {{- $simulate := dict }}
  {{- range $key, $value := .Values.simulate }}
    {{- if ne (toString $value) "0" }}{{ $_ = set $simulate $key $value }}{{ end }}
  {{- end }}
  {{- $_ = mergeOverwrite $config (dict "driver" "simulated" "simulate" $simulate) }}
{{- end }}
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

{{- define "a5.logFlags" -}}
- --log-format={{ .Values.logs.format }}
- --log-level={{ .Values.logs.level }}
{{- end }}

{{/* What the operator's pods and the install check have in common. Both pass the restricted Pod Security level. */}}
{{- define "a5.unprivilegedPod" -}}
serviceAccountName: a5-operator
imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 2 }}
nodeSelector: {{- toYaml .Values.operator.nodeSelector | nindent 2 }}
tolerations: {{- toYaml .Values.operator.tolerations | nindent 2 }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- define "a5.unprivilegedContainer" -}}
{{ include "a5.image" . }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The namespaces that all of these selectors choose. */}}
{{- define "a5.namespaces" -}}
{{- $all := list }}
{{- range . }}
  {{- $all = concat $all (.matchExpressions | default list) }}
  {{- range $key, $value := .matchLabels }}
    {{- $all = append $all (dict "key" $key "operator" "In" "values" (list (toString $value))) }}
  {{- end }}
{{- end -}}
namespaceSelector: {{ $all | empty | ternary dict (dict "matchExpressions" $all) | toJson }}
{{- end }}

{{/* cert-manager gets a Secret of its own, so that the replicas of the other mode keep theirs during a switch. */}}
{{- define "a5.webhookSecret" -}}
a5-operator-webhook{{ if .Values.certManager.enabled }}-tls{{ end }}
{{- end }}

{{- define "a5.webhookMetadata" -}}
name: a5-operator-webhook
labels: {{- include "a5.labels" (dict "root" . "component" "operator") | nindent 2 }}
{{- if .Values.certManager.enabled }}
annotations:
  cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/a5-operator-webhook
{{- end }}
{{- end }}

{{/* The operator or cert-manager's cainjector adds the caBundle. */}}
{{- define "a5.webhookClient" -}}
sideEffects: {{ eq .path "/gate" | ternary "NoneOnDryRun" "None" }}
admissionReviewVersions: [v1]
clientConfig:
  service:
    name: a5-operator
    namespace: {{ .root.Release.Namespace }}
    port: {{ .root.Values.operator.webhookPort }}
    path: {{ .path }}
{{- end }}

{{/* A policy's binding, and its head. The spec goes on below it. */}}
{{- define "a5.policy" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: a5-operator-{{ .name }}
  labels: {{- include "a5.labels" (dict "root" .root "component" "policy") | nindent 4 }}
spec:
  policyName: a5-operator-{{ .name }}
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: a5-operator-{{ .name }}
  labels: {{- include "a5.labels" (dict "root" .root "component" "policy") | nindent 4 }}
spec:
  failurePolicy: Fail
{{- end }}

{{/* In CEL: whether the request is from this service account of ours. */}}
{{- define "a5.isFrom" -}}
request.userInfo.username == 'system:serviceaccount:{{ .root.Release.Namespace }}:{{ .account }}'
{{- end }}
