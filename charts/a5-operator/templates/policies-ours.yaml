{{- include "a5.complete" . }}
{{- /* What RBAC cannot say of our own two accounts. */}}
{{- if .Values.admissionPolicies.enabled }}
{{- $agent := include "a5.isFrom" (dict "root" . "account" "a5-operator-agent") }}
{{- $operator := include "a5.isFrom" (dict "root" . "account" "a5-operator") }}
{{ include "a5.policy" (dict "root" . "name" "own-node") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes]}
      - operations: [CREATE, UPDATE]
        apiGroups: [a5-operator.io]
        apiVersions: ["*"]
        resources: [npunodes, npunodes/status, npuprobes/status, supervisorreports]
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      reason: Forbidden
      message: an agent may write only the objects of the node that its pod's token names
---
{{ include "a5.policy" (dict "root" . "name" "own-lease") }}
  matchConstraints:
    # Kubelets' own Leases then cost no evaluation.
    namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: {{ quote .Release.Namespace }}}}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases]}
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(node,
          object.metadata.name == 'a5-agent-' + node)
      reason: Forbidden
      message: an agent may write only the Lease of the node that its pod's token names
---
{{ include "a5.policy" (dict "root" . "name" "agent-down") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [a5-operator.io], apiVersions: ["*"], resources: [npunodes/status]}
  matchConditions:
    - {name: operator, expression: {{ quote $operator }}}
  validations:
    - expression: >-
        [object, oldObject].all(side, dyn(side).?status.orValue({}).all(field,
          field == 'conditions' || dyn(object).?status[?field] == dyn(oldObject).?status[?field]) &&
          side.?status.?conditions.orValue([]).all(condition, condition.type == 'Ready' ||
            [object, oldObject].all(other, condition in other.?status.?conditions.orValue([])))) &&
        object.?status.?conditions.orValue([]).exists(condition, condition.type == 'Ready' &&
          condition.status == 'False' && condition.reason in ['AgentGone', 'AgentPaused', 'AgentSilent'])
      reason: Forbidden
      message: of an NPUNode, the operator may only set the condition Ready to say that the agent is down
---
{{ include "a5.policy" (dict "root" . "name" "node-keys") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes]}
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  variables:
    - name: labels
      expression: >-
        ['accelerator', 'accelerator-type', 'host-arch', 'servertype', 'node.kubernetes.io/npu.chip.name',
         'mind-cluster/npu-chip-memory', 'huawei.com/driver.version', 'huawei.com/topotree.superpodid',
         'huawei.com/topotree.rackid', 'huawei.com/topotree.serverid', 'a5-operator.io/soc', 'a5-operator.io/npu-arch',
         'a5-operator.io/ai-cores', 'a5-operator.io/npu-memory-gib', 'a5-operator.io/unified-buffer-kib']
    - name: annotations
      expression: >-
        ['superPodID', 'rackID', 'serverIndex', 'a5-operator.io/derived-product', 'a5-operator.io/simulated-index']
  validations:
    {{- range list "labels" "annotations" }}
    - expression: >-
        [object, oldObject].all(node, node.metadata.?{{ . }}.orValue({}).all(key,
          key in variables.{{ . }} || object.metadata.?{{ . }}[?key] == oldObject.metadata.?{{ . }}[?key]))
      reason: Forbidden
      message: an agent may change only the {{ . }} that describe its NPUs
    {{- end }}
    - expression: >-
        {{- range list "unschedulable" "podCIDR" "podCIDRs" "providerID" "externalID" "configSource" }}
        object.?spec.?{{ . }} == oldObject.?spec.?{{ . }} &&
        {{- end }}
        (object.?spec.?taints == oldObject.?spec.?taints || object.?spec.?taints.orValue([]) ==
          oldObject.?spec.?taints.orValue([]).filter(taint, taint.key != 'a5-operator.io/validation')) &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
      reason: Forbidden
      message: an agent may not change its Node's spec, finalizers or owners, except to remove the validation taint
---
{{ include "a5.policy" (dict "root" . "name" "ca-bundle") }}
  matchConstraints:
    resourceRules:
      - operations: [UPDATE]
        apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  matchConditions:
    - {name: operator, expression: {{ quote $operator }}}
  variables:
    - name: sides
      expression: >-
        [object, oldObject].map(side, side.?webhooks.orValue([]).map(hook, [
          dyn(hook.name), dyn(hook.?rules), dyn(hook.?objectSelector), dyn(hook.?namespaceSelector),
          dyn(hook.?matchConditions), dyn(hook.?failurePolicy), dyn(hook.clientConfig.?service), dyn(hook.clientConfig.?url)]))
  validations:
    - expression: variables.sides[0] == variables.sides[1]
      reason: Forbidden
      message: the operator may not change what its webhooks are called for, or where
---
{{ include "a5.policy" (dict "root" . "name" "pod-writes") }}
  matchConstraints:
    objectSelector:
      matchExpressions: [{key: a5-operator.io/managed, operator: NotIn, values: ["true"]}]
    resourceRules:
      - {operations: [UPDATE, DELETE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - {name: operator, expression: {{ quote $operator }}}
  validations:
    - expression: >-
        oldObject.metadata.?labels[?'a5-operator.io/managed'].orValue('') == 'true' ||
        object == null && oldObject.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'AscendJob')
      reason: Forbidden
      message: the operator may change only labelled pods, and delete only those and AscendJobs'
---
{{ include "a5.policy" (dict "root" . "name" "pod-status") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
  matchConditions:
    - {name: operator, expression: {{ quote $operator }}}
  validations:
    - expression: oldObject.metadata.?labels[?'a5-operator.io/managed'].orValue('') == 'true'
      reason: Forbidden
      message: the operator may change only labelled pods
    - expression: >-
        [object, oldObject].all(pod, dyn(pod.status).all(field,
          field == 'conditions' || dyn(object.status)[?field] == dyn(oldObject.status)[?field]) &&
          pod.status.?conditions.orValue([]).all(condition, condition.type == 'DisruptionTarget' ||
            [object, oldObject].all(side, condition in side.status.?conditions.orValue([]))))
      reason: Forbidden
      message: of a pod's status, the operator may change only the condition DisruptionTarget
---
{{ include "a5.policy" (dict "root" . "name" "wakeups") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [replicasets/status, statefulsets/status]}
      - {operations: [UPDATE], apiGroups: [kubeflow.org], apiVersions: [v1], resources: [pytorchjobs/status]}
  matchConditions:
    - {name: operator, expression: {{ quote $operator }}}
  validations:
    - expression: >-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        [object, oldObject].all(side,
          side.metadata.?annotations.orValue({}).all(key, key == 'a5-operator.io/quota-turn' ||
            object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]) &&
          dyn(side).?status.orValue({}).all(field, field == 'lastReconcileTime' ||
            dyn(object).?status[?field] == dyn(oldObject).?status[?field]))
      reason: Forbidden
      message: the operator may change only the annotation a5-operator.io/quota-turn, or status.lastReconcileTime
---
{{ include "a5.policy" (dict "root" . "name" "images") }}
  matchConstraints:
    objectSelector: {matchLabels: {a5-operator.io/managed: "true"}}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
  matchConditions:
    - name: new-image
      expression: >-
        (object.spec.containers + object.spec.?initContainers.orValue([])).map(c, c.image) !=
        (oldObject.spec.containers + oldObject.spec.?initContainers.orValue([])).map(c, c.image)
  validations:
    - expression: {{ printf "!(%s)" $operator | quote }}
      reason: Forbidden
      message: the operator may not change a pod's images
{{- end }}
