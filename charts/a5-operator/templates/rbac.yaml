{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "operator" }}
{{- $agent := dict "root" . "component" "agent" }}
{{ include "a5.access" (dict "root" . "component" "operator" "name" "a5-operator") }}
rules:
  # Patch releases a pod. Delete restarts a rank whose table or node has changed.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch, delete]
  # Before that it gets the condition DisruptionTarget. A policy keeps the operator from the rest of the status.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  # A failed job is diagnosed from its pods' logs.
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  # A plan honours volumes' node affinity, and the namespace selectors of pod affinity.
  - {apiGroups: [""], resources: [namespaces, persistentvolumeclaims, persistentvolumes], verbs: [list, watch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [list, watch]}
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
  # One Service leads to each gang's pod rank 0.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch, create, patch, delete]
  # A kind is watched only in the namespaces where labelled pods name it. A rule for a kind that is absent does nothing.
  # Patch takes away a Job's retries after an error that would only repeat, and stops an MPIJob's launcher.
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, patch]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get, list, watch]}
  - {apiGroups: [apps], resources: [statefulsets, deployments, replicasets], verbs: [get, list, watch]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, list, watch]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, list, watch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get, list, watch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, mpijobs], verbs: [get, list, watch]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, list, watch]}
  - {apiGroups: [mindxdl.gitee.com], resources: [ascendjobs], verbs: [get, list, watch]}
  # A Lease shows that an agent runs, or a scheduler that a workload names.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list]}
  # For a warning: a TrainJob's label is in its runtime.
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes, clustertrainingruntimes], verbs: [get]}
  # Gangs take turns under a quota. A patch of the status ends a controller's backoff, and a policy allows nothing else.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [apps], resources: [replicasets/status, statefulsets/status], verbs: [patch]}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs/status], verbs: [patch]}
  {{- if .Values.operator.preemption }}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.dra.enabled }}
  # A template says what a pod asks for, and a claim says which NPUs it got. The operator writes neither.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims, resourceclaimtemplates], verbs: [get, list, watch]}
  # A gang is not released to a node whose slice is missing.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.mindcluster.replaceVolcano }}
  # A PodGroup's minMember gives the size of its gang.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [get, list, watch]}
  {{- end }}
  {{- if or .Values.mindcluster.enabled .Values.ascendJob.enabled }}
  # For rings-config-<job>. RBAC cannot name a prefix.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, create, update]}
  {{- end }}
  - apiGroups: [a5-operator.io]
    resources: [npunodes, networkfaults, supervisorreports]
    verbs: [list, watch]
  # It marks the NPUNode of an agent that is down. A policy keeps it from the rest of the status.
  - {apiGroups: [a5-operator.io], resources: [npunodes], verbs: [get]}
  - {apiGroups: [a5-operator.io], resources: [npunodes/status], verbs: [patch]}
  - apiGroups: [a5-operator.io]
    resources: [ranktables]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [a5-operator.io]
    resources: [ranktables/status]
    verbs: [update]
  - apiGroups: [a5-operator.io]
    resources: [ranktablechunks]
    verbs: [get, list, watch, create, delete]
  {{- if not .Values.certManager.enabled }}
  # It writes their caBundle. A policy keeps it from the rest.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [a5-operator-webhook]
    verbs: [list, watch, update]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "a5.webhookSecret" . }}]
    verbs: [list, watch{{ if not .Values.certManager.enabled }}, update{{ end }}]
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [a5-operator], verbs: [get, update]}
  # RBAC cannot limit this to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: a5-operator}
subjects:
  - {kind: ServiceAccount, name: a5-operator, namespace: {{ .Release.Namespace }}}
---
{{ include "a5.access" (dict "root" . "component" "agent" "name" "a5-operator-agent") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Patch keeps the node's labels and annotations current. Policies keep each agent's writes to its own node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  - apiGroups: [a5-operator.io]
    resources: [npunodes]
    verbs: [list, watch, create]
  - apiGroups: [a5-operator.io]
    resources: [npunodes/status]
    verbs: [update]
  - apiGroups: [a5-operator.io]
    resources: [supervisorreports]
    verbs: [list, watch, create, update]
  - apiGroups: [a5-operator.io]
    resources: [ranktables]
    verbs: [list, watch]
  - apiGroups: [a5-operator.io]
    resources: [ranktablechunks]
    verbs: [get]
  {{- if .Values.dra.enabled }}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  # It removes the huawei.com/npu: 0 that the device plugin leaves behind. A policy keeps it from the rest of the status.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: a5-operator-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $agent | nindent 4 }}
rules:
  # The heartbeat. RBAC cannot name a prefix, so a policy keeps each agent to its own Lease.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: a5-operator-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $agent | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: a5-operator-agent}
subjects:
  - {kind: ServiceAccount, name: a5-operator-agent, namespace: {{ .Release.Namespace }}}
---
# Whoever may view a namespace may read its rank tables.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: a5-operator-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- include "a5.labels" $us | nindent 4 }}
rules:
  - apiGroups: [a5-operator.io]
    resources: [ranktables, ranktablechunks]
    verbs: [get, list, watch]
