{{ include "a5.access" (dict "root" . "component" "operator" "name" "a5-operator") }}
rules:
  # Patch releases a pod. Delete restarts a rank whose table or node has changed.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, patch, delete]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [a5-operator.io]
    resources: [npunodes]
    verbs: [list, watch]
  - apiGroups: [a5-operator.io]
    resources: [ranktables]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [a5-operator.io]
    resources: [ranktables/status]
    verbs: [update]
  - apiGroups: [a5-operator.io]
    resources: [ranktablechunks]
    verbs: [create, deletecollection]
---
{{ include "a5.access" (dict "root" . "component" "agent" "name" "a5-operator-agent") }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
  # Patch keeps the node's labels and annotations current.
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
    resources: [ranktables]
    verbs: [list, watch]
  - apiGroups: [a5-operator.io]
    resources: [ranktablechunks]
    verbs: [get]
---
# Whoever may view a namespace may read its rank tables.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: a5-operator-view
  labels:
    rbac.authorization.k8s.io/aggregate-to-view: "true"
    {{- include "a5.labels" (dict "root" . "component" "operator") | nindent 4 }}
rules:
  - apiGroups: [a5-operator.io]
    resources: [ranktables, ranktablechunks]
    verbs: [get, list, watch]
