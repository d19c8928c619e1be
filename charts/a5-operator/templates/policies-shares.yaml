{{- include "a5.complete" . }}
{{- /* Pods with a share need no label, so the webhook seldom sees them. Without this policy the node would be the first
to refuse a wrong request, and a Deployment would go on replacing its failed pods. workloads/shares.py has the same rules. */}}
{{- if and .Values.admissionPolicies.enabled .Values.sharing.enabled }}
{{ include "a5.policy" (dict "root" . "name" "shares") }}
  matchConstraints:
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets]}
      - {operations: [CREATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
  # A workload that is older than the policy can still be scaled, mended and deleted.
  matchConditions:
    - name: new-template
      expression: oldObject == null || dyn(object).spec.template != dyn(oldObject).spec.template
  variables:
    - name: spec
      expression: "request.kind.kind == 'Pod' ? dyn(object).spec : dyn(object).spec.template.spec"
    - name: containers
      expression: variables.spec.containers + variables.spec.?initContainers.orValue([])
    - name: sharing
      expression: >-
        variables.containers.filter(c, string(c.?resources.?limits[?'huawei.com/npu.shared'].orValue('0')) != '0')
  validations:
    - expression: >-
        size(variables.sharing) == 0 ||
        variables.containers.all(c, string(c.?resources.?limits[?'huawei.com/npu'].orValue('0')) == '0')
      message: >-
        a pod cannot have both whole NPUs and huawei.com/npu.shared. Ask for whole NPUs only, or move the share to a
        pod of its own
    {{- if .Values.dra.enabled }}
    # A policy cannot read the template that a pod names, so it knows only the chart's own, by their names.
    - expression: >-
        size(variables.sharing) == 0 || !(request.namespace in {{ toStrings .Values.dra.templateNamespaces | toJson }}) ||
        variables.spec.?resourceClaims.orValue([]).all(claim, !(claim.?resourceClaimTemplateName.orValue('') in
          {{ include "a5.claimTemplates" . | fromYaml | keys | sortAlpha | toJson }}))
      message: >-
        a pod cannot have both a claim for whole NPUs and huawei.com/npu.shared. Remove the claim, or move the share to
        a pod of its own
    {{- end }}
    - expression: variables.sharing.all(c, string(c.resources.limits['huawei.com/npu.shared']) == '1')
      message: >-
        a container can have only one share, since several could lie on different NPUs. Ask for 1 of
        huawei.com/npu.shared, or for a whole NPU with huawei.com/npu
{{- end }}
