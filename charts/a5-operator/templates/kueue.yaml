{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "operator" }}
# Without Kueue these rules do nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: a5-operator-kueue
  labels: {{- include "a5.labels" $us | nindent 4 }}
rules:
  # A pod group's Workload says how many of its pods have NPUs.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get]}
  # A job that Kueue has placed leaves a faulty node by an eviction. A policy keeps the operator from the rest.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: a5-operator-kueue
  labels: {{- include "a5.labels" $us | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: a5-operator-kueue}
subjects:
  - {kind: ServiceAccount, name: a5-operator, namespace: {{ .Release.Namespace }}}
{{- if .Values.admissionPolicies.enabled }}
---
{{ include "a5.policy" (dict "root" . "name" "kueue-evictions") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [kueue.x-k8s.io], apiVersions: ["*"], resources: [workloads/status]}
  matchConditions:
    - {name: operator, expression: {{ include "a5.isFrom" (dict "root" . "account" "a5-operator") | quote }}}
  validations:
    - expression: >-
        oldObject.spec.podSets.exists(podSet, podSet.template.spec.containers.exists(c,
          {{- if .Values.dra.enabled }}
          size(c.?resources.?claims.orValue([])) > 0 ||
          {{- end }}
          'huawei.com/npu' in c.?resources.?limits.orValue({})))
      reason: Forbidden
      message: the operator may evict only Workloads with NPUs
    - expression: >-
        [object, oldObject].all(workload, workload.?status.orValue({}).all(field,
          field in ['conditions', 'admissionChecks', 'unhealthyNodes'] ||
            object.?status[?field] == oldObject.?status[?field]) &&
          workload.?status.?conditions.orValue([]).all(condition, condition.type == 'Evicted' ||
            [object, oldObject].all(side, condition in side.?status.?conditions.orValue([])))) &&
        object.status.conditions.exists(condition, condition.type == 'Evicted' && condition.status == 'True') &&
        object.status.?admissionChecks.orValue([]).all(check, check.state == 'Pending')
      reason: Forbidden
      message: the operator may evict a Workload, and change nothing else of its status
{{- end }}
