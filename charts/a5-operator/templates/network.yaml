{{- include "a5.complete" . }}
{{- if .Values.networkProbes.enabled }}
{{- range $component, $account := dict "operator" "a5-operator" "agent" "a5-operator-agent" }}
{{- $labels := include "a5.labels" (dict "root" $ "component" $component) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $account }}-network
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $account }}-network}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $account }}-network
  labels: {{- $labels | nindent 4 }}
rules:
  {{- if eq $component "operator" }}
  - {apiGroups: [a5-operator.io], resources: [npuprobes], verbs: [get, list, watch, create, update]}
  - {apiGroups: [a5-operator.io], resources: [networkfaults], verbs: [list, watch, create, update, delete]}
  # An NPUProbe is owned by its NPUNode, which takes that one's UID.
  - {apiGroups: [a5-operator.io], resources: [npunodes], verbs: [get]}
  {{- else }}
  - {apiGroups: [a5-operator.io], resources: [npuprobes], verbs: [list, watch]}
  - {apiGroups: [a5-operator.io], resources: [npuprobes/status], verbs: [update]}
  {{- end }}
{{- end }}
{{- end }}
