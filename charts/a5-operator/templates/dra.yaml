{{- include "a5.complete" . }}
{{- if and .Values.dra.default (not .Values.dra.enabled) }}
  {{- fail "dra.default has no effect without dra.enabled: set both or neither" }}
{{- end }}
{{- if .Values.dra.enabled }}
{{- $labels := include "a5.labels" (dict "root" . "component" "agent") }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: npu.huawei.com
  labels: {{- $labels | nindent 4 }}
spec:
  selectors:
    - cel: {expression: device.driver == "npu.huawei.com"}
  # The API server drops this field where the feature gate DRAExtendedResource is off.
  extendedResourceName: huawei.com/npu
{{- $templates := include "a5.claimTemplates" . | fromYaml }}
{{- range $namespace := .Values.dra.templateNamespaces }}
{{- range $name, $counts := $templates }}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        {{- range $index, $count := $counts }}
        - {name: mesh-{{ $index }}, exactly: {deviceClassName: npu.huawei.com, count: {{ $count }}}}
        {{- end }}
      constraints:
        {{- range $index, $count := $counts }}
        - {requests: [mesh-{{ $index }}], matchAttribute: a5-operator.io/mesh}
        {{- end }}
{{- end }}
{{- end }}
{{- if .Values.admissionPolicies.enabled }}
{{- $agent := include "a5.isFrom" (dict "root" . "account" "a5-operator-agent") }}
---
{{ include "a5.policy" (dict "root" . "name" "own-slice") }}
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices]}
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  variables:
    - name: slice
      expression: "object != null ? object : oldObject"
  validations:
    # A pool's name counts too: a higher generation of another node's pool would hide that node's devices.
    - expression: >-
        variables.slice.spec.driver == 'npu.huawei.com' &&
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]).exists(node,
          variables.slice.spec.?nodeName.orValue('') == node && variables.slice.spec.pool.name == node)
      reason: Forbidden
      message: an agent may write only the NPU slices of the node that its pod's token names
---
{{ include "a5.policy" (dict "root" . "name" "node-status") }}
  matchConstraints:
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes/status]}
  matchConditions:
    - {name: agent, expression: {{ quote $agent }}}
  validations:
    - expression: >-
        request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]
      reason: Forbidden
      message: an agent may write only the objects of the node that its pod's token names
    # A write to the status can also change the metadata.
    - expression: >-
        {{- range list "labels" "annotations" "finalizers" "ownerReferences" }}
        object.metadata.?{{ . }} == oldObject.metadata.?{{ . }} &&
        {{- end }}
        [object, oldObject].all(node, dyn(node.status).all(field, field in ['capacity', 'allocatable'] ?
          dyn(node.status)[field].all(name, name == 'huawei.com/npu' ? !dyn(object.status)[?field][?name].hasValue() :
            dyn(object.status)[?field][?name] == dyn(oldObject.status)[?field][?name]) :
          dyn(object.status)[?field] == dyn(oldObject.status)[?field]))
      reason: Forbidden
      message: of its Node's status, an agent may only remove huawei.com/npu from the capacity and allocatable
{{- end }}
{{- end }}
