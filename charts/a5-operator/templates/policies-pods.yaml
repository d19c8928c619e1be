{{- include "a5.complete" . }}
{{- /* What keeps a pod from forging its place in a gang. Only pods with one of our labels are looked at.
The API server converts the object several times for each policy, so there is one for each operation. */}}
{{- if .Values.admissionPolicies.enabled }}
{{- $operator := include "a5.isFrom" (dict "root" . "account" "a5-operator") }}
{{- $labelled := "objectSelector: {matchLabels: {a5-operator.io/managed: \"true\"}}" }}
{{ include "a5.policy" (dict "root" . "name" "stamps") }}
  matchConstraints:
    {{ $labelled }}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - {name: not-the-operator, expression: {{ printf "!(%s)" $operator | quote }}}
  variables:
    - name: stamps
      expression: >-
        ['a5-operator.io/table', 'a5-operator.io/table-uid', 'a5-operator.io/pod-rank', 'a5-operator.io/first-rank',
         'a5-operator.io/rank-count', 'a5-operator.io/pod-count', 'a5-operator.io/leader-address',
         'a5-operator.io/leader-port', 'a5-operator.io/leader-npus',
         'a5-operator.io/pinned-to', 'a5-operator.io/pinned-at', 'a5-operator.io/placed-by',
         'a5-operator.io/ray-member', 'a5-operator.io/claim',
         'a5-operator.io/made-by', 'a5-operator.io/restarting'].filter(key,
          object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key]) +
        ['a5-operator.io/managed'].filter(key, object.metadata.?labels[?key] != oldObject.metadata.?labels[?key])
    # These say which gang a pod is in, and where. Taking one off, as to debug a pod, claims nothing.
    - name: claims
      expression: >-
        ['a5-operator.io/group', 'a5-operator.io/index', 'controller-uid', 'batch.kubernetes.io/controller-uid',
         'batch.kubernetes.io/job-completion-index', 'apps.kubernetes.io/pod-index', 'pod-template-hash',
         'jobset.sigs.k8s.io/jobset-name', 'jobset.sigs.k8s.io/replicatedjob-name', 'jobset.sigs.k8s.io/job-index',
         'ray.io/node-type', 'ray.io/group', 'ray.io/worker-group-replica-index', 'ray.io/worker-group-replica-name',
         'ray.io/replica-host-index',
         'leaderworkerset.sigs.k8s.io/name', 'leaderworkerset.sigs.k8s.io/group-index',
         'leaderworkerset.sigs.k8s.io/worker-index', 'training.kubeflow.org/replica-type',
         'training.kubeflow.org/replica-index', 'volcano.sh/task-spec', 'volcano.sh/task-index'].filter(key,
          !(object.metadata.?labels[?key] in [optional.none(), oldObject.metadata.?labels[?key]]) ||
          !(object.metadata.?annotations[?key] in [optional.none(), oldObject.metadata.?annotations[?key]]))
    - name: gated
      expression: >-
        [object, oldObject].map(pod, pod.spec.?schedulingGates.orValue([]).exists(g, g.name == 'a5-operator.io/gang'))
    {{- include "a5.administers" . | nindent 4 }}
    {{- include "a5.controls" . | nindent 4 }}
  validations:
    {{- include "a5.ownerRule" (printf "!(%s)" (include "a5.hasNewOwner" .)) | nindent 4 }}
    - expression: size(variables.stamps) == 0 || variables.administers
      reason: Forbidden
      messageExpression: >-
        variables.stamps.join(', ') + ' cannot be changed on a labelled pod. Delete the pod to have it made again'
    - expression: size(variables.claims) == 0 || variables.controls || variables.administers
      reason: Forbidden
      messageExpression: variables.claims.join(', ') + ' gives a labelled pod its rank, and cannot be changed'
    - expression: variables.gated[0] == variables.gated[1] || variables.administers
      reason: Forbidden
      message: only the operator lifts the gate a5-operator.io/gang. `kubectl get ranktables` says what it waits for
---
{{ include "a5.policy" (dict "root" . "name" "leader") }}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: a5-operator.io/leader, operator: Exists}]
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - {name: not-the-operator, expression: {{ printf "!(%s)" $operator | quote }}}
  validations:
    - expression: >-
        !object.metadata.?labels[?'a5-operator.io/leader'].hasValue() || oldObject != null &&
        object.metadata.?labels[?'a5-operator.io/leader'] == oldObject.metadata.?labels[?'a5-operator.io/leader']
      reason: Forbidden
      message: the label a5-operator.io/leader draws a job's rendezvous to a pod, and only the operator sets it
---
{{ include "a5.policy" (dict "root" . "name" "new-pods") }}
  matchConstraints:
    {{ $labelled }}
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  variables:
    {{- include "a5.controls" . | nindent 4 }}
  validations:
    {{- include "a5.ownerRule" "false" | nindent 4 }}
    # Elsewhere the webhook is not called, so it would neither gate the pod nor take off forged stamps.
    - expression: >-
        {{- $selector := include "a5.namespaces" (list .Values.namespaceSelector) | fromYaml }}
        {{- range $selector.namespaceSelector.matchExpressions }}
        {{- $label := printf "namespaceObject.metadata.?labels[?%s]" (toJson .key) }}
        {{- $test := hasSuffix "In" .operator | ternary (printf ".optMap(v, v in %s).orValue(false)" (toJson .values)) ".hasValue()" }}
        {{ if contains "Not" .operator }}!{{ end }}{{ $label }}{{ $test }} &&
        {{- end }}
        true ||
        !object.metadata.?annotations[?'a5-operator.io/claim'].hasValue() &&
        {{- if .Values.dra.enabled }}
        size(object.spec.?resourceClaims.orValue([])) == 0 &&
        {{- end }}
        !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
          string(c.?resources.?limits[?'huawei.com/npu'].orValue('0')) != '0')
      reason: Forbidden
      message: >-
        a5-operator does not serve this namespace. Remove the label a5-operator.io/managed, or have the namespace
        match the chart value namespaceSelector
    - expression: >-
        object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false)) ||
        !['controller-uid', 'batch.kubernetes.io/controller-uid', 'pod-template-hash', 'apps.kubernetes.io/pod-index']
          .exists(key, key in object.metadata.labels)
      reason: Forbidden
      message: >-
        this pod has no controller, and labels by which another workload would adopt it into its gang. Remove
        controller-uid, pod-template-hash and apps.kubernetes.io/pod-index from its labels
---
{{ include "a5.policy" (dict "root" . "name" "owners") }}
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [replicasets, statefulsets]}
  matchConditions:
    - name: labelled
      expression: object.?spec.?template.?metadata.?labels[?'a5-operator.io/managed'].orValue('') == 'true'
    - name: owned
      expression: has(object.metadata.ownerReferences)
    - name: new-claim
      expression: >-
        oldObject == null ||
        oldObject.?spec.?template.?metadata.?labels[?'a5-operator.io/managed'].orValue('') != 'true' ||
        {{ include "a5.hasNewOwner" . }}
  variables:
    {{- include "a5.controls" . | nindent 4 }}
  validations:
    {{- include "a5.ownerRule" "false" | nindent 4 }}
{{- end }}

{{- define "a5.hasNewOwner" -}}
object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false) &&
{{- " " }}!oldObject.metadata.?ownerReferences.orValue([]).exists(o, o.uid == owner.uid && o.?controller.orValue(false)))
{{- end }}

{{/* Takes the condition under which it does not apply. */}}
{{- define "a5.ownerRule" -}}
- expression: >-
    {{ . }} || size(variables.owners) == 0 || variables.controls
  reason: Forbidden
  messageExpression: >-
    'only the controller of ' + variables.owners.map(owner, owner.kind + ' ' + owner.name).join() +
    ' may add to its gang. Remove metadata.ownerReferences'
{{- end }}

{{- define "a5.administers" -}}
# Whoever may write a table could give any rank anyway.
- name: administers
  expression: >-
    authorizer.group('a5-operator.io').resource('ranktables').subresource('status')
      .namespace(request.namespace).check('update').allowed()
{{- end }}

{{- define "a5.controls" -}}
- name: owners
  expression: >-
    object.metadata.?ownerReferences.orValue([]).filter(owner, owner.?controller.orValue(false) && (
      owner.kind in ['Job', 'ReplicaSet', 'StatefulSet', 'Deployment', 'JobSet', 'LeaderWorkerSet', 'PyTorchJob',
                     'MPIJob', 'AscendJob', 'RayCluster'] ||
      owner.kind == 'Pod' && request.kind.kind == 'StatefulSet'))
# A workload's controller may write its status, and its users may not. A LeaderWorkerSet's makes what its pods own.
- name: controls
  expression: >-
    variables.owners.exists(owner, ['update', 'patch'].exists(verb, (owner.kind == 'Pod'
      ? authorizer.group('leaderworkerset.x-k8s.io').resource('leaderworkersets')
      : authorizer.group(owner.apiVersion.split('/')[0]).resource(owner.kind.lowerAscii() + 's'))
      .subresource('status').namespace(request.namespace).check(verb).allowed()))
{{- end }}
