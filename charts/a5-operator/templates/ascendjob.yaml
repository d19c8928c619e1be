{{- include "a5.complete" . }}
{{- if .Values.ascendJob.enabled }}
{{- $labels := include "a5.labels" (dict "root" . "component" "operator") }}
{{- $name := "ascendjobs.mindxdl.gitee.com" }}
{{- $found := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" $name }}
{{- $release := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found }}
{{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $found }}
{{- /* A definition that MindCluster installed is used as it is. */}}
{{- if or (not $found) (and (eq $release .Release.Name) (eq $namespace .Release.Namespace)) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: {{ $name }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: mindxdl.gitee.com
  scope: Namespaced
  names: {kind: AscendJob, singular: ascendjob, plural: ascendjobs, shortNames: [acjob]}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: ".status.conditions[-1:].type"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          description: A training job. Its label framework must be pytorch, mindspore or tensorflow.
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                replicaSpecs:
                  type: object
                  description: "By role: Worker, and the framework's leader (Master, Scheduler or Chief)."
                  additionalProperties:
                    type: object
                    properties:
                      replicas: {type: integer, format: int32, description: 1 unless set.}
                      restartPolicy: {type: string, description: "Never (the default), OnFailure, Always or ExitCode."}
                      template:
                        type: object
                        description: A pod template with a container named ascend.
                        x-kubernetes-preserve-unknown-fields: true
                schedulerName: {type: string, description: Empty or volcano means the default scheduler.}
                successPolicy: {type: string, description: AllWorkers does not wait for a leader without NPUs.}
                runPolicy:
                  type: object
                  properties:
                    backoffLimit: {type: integer, format: int32, description: Retries allowed. 0 means no limit.}
                    cleanPodPolicy:
                      type: string
                      description: "The pods to delete at the end: None (the default), Running or All."
                    activeDeadlineSeconds:
                      type: integer
                      format: int64
                      description: The job fails this long after status.startTime.
                    ttlSecondsAfterFinished:
                      type: integer
                      format: int32
                      description: The job is deleted this long after its end.
                    schedulingPolicy:
                      type: object
                      description: Only priorityClass has an effect.
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        priorityClass: {type: string, description: For pods whose template names none.}
            status:
              type: object
              properties:
                conditions:
                  type: array
                  description: The last one is the job's state.
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastUpdateTime: {type: string, format: date-time}
                      lastTransitionTime: {type: string, format: date-time}
                replicaStatuses:
                  type: object
                  additionalProperties:
                    type: object
                    properties:
                      active: {type: integer}
                      succeeded: {type: integer}
                      failed: {type: integer}
                startTime: {type: string, format: date-time}
                completionTime: {type: string, format: date-time}
                lastReconcileTime: {type: string, format: date-time}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: a5-operator-ascendjob
  labels: {{- $labels | nindent 4 }}
rules:
  # Patch records retries. Delete is for ttlSecondsAfterFinished.
  - apiGroups: [mindxdl.gitee.com]
    resources: [ascendjobs]
    verbs: [get, list, watch, patch, delete]
  # Some clusters ask for finalizers before a pod may hold up its owner's deletion.
  - apiGroups: [mindxdl.gitee.com]
    resources: [ascendjobs/status, ascendjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: a5-operator-ascendjob
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: a5-operator-ascendjob}
subjects:
  - {kind: ServiceAccount, name: a5-operator, namespace: {{ .Release.Namespace }}}
{{- range $role, $verbs := dict "view" "get, list, watch" "edit" "create, update, patch, delete, deletecollection" }}
---
# Whoever may {{ $role }} a namespace may {{ $role }} its AscendJobs.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: a5-operator-ascendjob-{{ $role }}
  labels:
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
    {{- $labels | nindent 4 }}
rules:
  - apiGroups: [mindxdl.gitee.com]
    resources: [ascendjobs]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
