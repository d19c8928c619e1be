{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "operator" }}
{{- $namespaces := include "a5.namespaces" (list .Values.namespaceSelector) }}
{{- $disrupted := "object.status.?conditions.orValue([]).exists(c, c.type == 'DisruptionTarget' && c.status == 'True')" }}
{{- if not .Values.certManager.enabled }}
# The operator fills it, so that rendered manifests hold no key and are the same each time.
apiVersion: v1
kind: Secret
metadata:
  name: a5-operator-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: a5-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  selector:
    {{- include "a5.selector" $us | nindent 4 }}
    a5-operator.io/elects: "true"
  ports:
    - {name: webhook, port: {{ .Values.operator.webhookPort }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{- include "a5.webhookMetadata" . | nindent 2 }}
webhooks:
  {{- if .Values.mindcluster.enabled }}
  # This one sets our label, so it comes first. MindCluster's label may be on the workload alone, and so
  # every NPU pod of a kind that MindCluster knows is looked at.
  - name: mindcluster.a5-operator.io
    {{- include "a5.namespaces" (list .Values.namespaceSelector .Values.mindcluster.namespaceSelector) | nindent 4 }}
    matchConditions:
      - name: no-older-chip
        expression: >-
          !object.spec.?containers.orValue([]).exists(c, c.?resources.?limits.orValue({}).exists(name,
            name.matches('(?i)^huawei[.]com/(ascend|npu-core)')))
      - name: habits
        expression: >-
          {{- if .Values.mindcluster.replaceVolcano }}
          object.spec.?schedulerName.orValue('') == 'volcano' ||
          {{- end }}
          object.spec.?volumes.orValue([]).exists(volume, volume.?name.orValue('') == 'ranktable') ||
          object.spec.?containers.orValue([]).exists(c,
            {{- if .Values.dra.enabled }}
            size(c.?resources.?claims.orValue([])) > 0 ||
            {{- end }}
            'huawei.com/npu' in c.?resources.?limits.orValue({})) && (
            ['ring-controller.atlas', 'deploy-name', 'volcano.sh/job-name'].exists(key,
              key in object.metadata.?labels.orValue({})) ||
            object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?kind.orValue('') == 'AscendJob'))
    failurePolicy: Fail
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/adopt") | nindent 4 }}
  {{- else if .Values.mindcluster.replaceVolcano }}
  {{- fail "mindcluster.replaceVolcano needs mindcluster.enabled: set that to true too" }}
  {{- else }}
  # Without rules this one is never called. It stays, because server-side apply cannot remove a webhook whose
  # caBundle cert-manager's cainjector has applied.
  - name: mindcluster.a5-operator.io
    {{- include "a5.webhookClient" (dict "root" . "path" "/adopt") | nindent 4 }}
  {{- end }}
  # A pod without NPUs asks for its gang's variables by an annotation alone. This one gives it our label and gate.
  - name: variables.a5-operator.io
    {{- $namespaces | nindent 4 }}
    objectSelector:
      matchExpressions: [{key: a5-operator.io/managed, operator: DoesNotExist}]
    matchConditions:
      - name: asks-and-has-no-npus
        expression: >-
          !object.metadata.?annotations[?'a5-operator.io/variables'].orValue('').matches('(?i)^ *(false|off)? *$') &&
          !object.spec.?containers.orValue([]).exists(c,
            string(c.?resources.?limits[?'huawei.com/npu'].orValue('0')) != '0')
    failurePolicy: Fail
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/gate") | nindent 4 }}
  - name: pods.a5-operator.io
    {{- $namespaces | nindent 4 }}
    # Only labelled pods depend on the operator. While it is down they are refused, and their controllers retry.
    objectSelector:
      matchLabels: {a5-operator.io/managed: "true"}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/gate") | nindent 4 }}
  # An MPIJob's launcher would fail without its workers, so its Job is created and resumed with no pods.
  - name: hold.a5-operator.io
    {{- $namespaces | nindent 4 }}
    matchConditions:
      - name: launcher
        expression: object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?kind.orValue('') == 'MPIJob')
      - name: new-or-resumed
        expression: oldObject == null || oldObject.spec.?suspend.orValue(false) && !object.spec.?suspend.orValue(false)
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/hold") | nindent 4 }}
  # These two keep a Job from spending retries on a pod that was drained, or that kubelet failed to admit.
  - name: policy.a5-operator.io
    {{- $namespaces | nindent 4 }}
    matchConditions:
      - name: labelled
        expression: object.?spec.?template.?metadata.?labels[?'a5-operator.io/managed'].orValue('') == 'true'
      # The API server would refuse such an update, which comes when a file is applied again.
      - name: new-or-in-conflict
        expression: >-
          oldObject == null ||
          has(object.spec.podFailurePolicy) && object.spec.?podReplacementPolicy.orValue('') == 'TerminatingOrFailed'
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/policy") | nindent 4 }}
  - name: excuse.a5-operator.io
    {{- $namespaces | nindent 4 }}
    objectSelector:
      matchLabels: {a5-operator.io/managed: "true"}
    matchConditions:
      # A drained pod needs this only where no podFailurePolicy can excuse it. Under a5-run a deleted pod does
      # too, since it never exits with 0. Kueue fails a pod that waits for a node which it is replacing.
      - name: not-admitted-or-drained
        expression: >-
          object.?status.?reason.orValue('').matches('^(UnexpectedAdmissionError|OutOf)') ||
          object.?status.?phase.orValue('') == 'Failed' && oldObject.?status.?phase.orValue('') != 'Failed' &&
          object.status.?conditions.orValue([]).exists(c, c.type == 'TerminatedByKueue') ||
          object.?status.?phase.orValue('') == 'Failed' && oldObject.?status.?phase.orValue('') != 'Failed' &&
          has(oldObject.metadata.deletionTimestamp) &&
          !('a5-operator.io/restarting' in object.metadata.?annotations.orValue({})) &&
          (object.spec.containers.exists(c, '/usr/local/bin/a5-run' in c.?command.orValue([])) ||
            {{ $disrupted }} &&
            ('volcano.sh/job-name' in object.metadata.labels ||
              object.spec.restartPolicy == 'OnFailure' && has(object.metadata.finalizers)))
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/excuse") | nindent 4 }}
  # A trainer that saves its work on SIGTERM exits with 0, and its controller would take that for success. Kubelet
  # repeats a status that is refused, and keeps the pod until it is stored, so no pause of the operator lets one through.
  - name: interrupt.a5-operator.io
    {{- $namespaces | nindent 4 }}
    objectSelector:
      matchLabels: {a5-operator.io/managed: "true"}
    matchConditions:
      - name: succeeds-when-told-to-stop
        expression: >-
          object.?status.?phase.orValue('') == 'Succeeded' && oldObject.?status.?phase.orValue('') != 'Succeeded' &&
          (has(oldObject.metadata.deletionTimestamp) || {{ $disrupted }}) &&
          !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.apiVersion == 'apps/v1')
    failurePolicy: Fail
    timeoutSeconds: 3
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/interrupt") | nindent 4 }}
  # Its peers may exit with 0 too. Every success in a gang comes here, so this one lets it pass while the operator is down.
  # An MPIJob ends with its launcher, which needs no label of ours.
  {{- $launchers := "{training.kubeflow.org/operator-name: mpi-operator, training.kubeflow.org/job-role: launcher}" }}
  {{- range $name, $labels := dict "succeed" "{a5-operator.io/managed: \"true\"}" "launcher" $launchers }}
  - name: {{ $name }}.a5-operator.io
    {{- $namespaces | nindent 4 }}
    objectSelector:
      matchLabels: {{ $labels }}
    matchConditions:
      - name: succeeds-in-a-gang
        expression: >-
          object.?status.?phase.orValue('') == 'Succeeded' && oldObject.?status.?phase.orValue('') != 'Succeeded' &&
          object.metadata.?annotations[?'a5-operator.io/pod-count'].orValue('') != '1'
    failurePolicy: Ignore
    timeoutSeconds: 9
    rules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/status]}
    {{- include "a5.webhookClient" (dict "root" $ "path" "/succeed") | nindent 4 }}
  {{- end }}
  # The install check and `a5ctl doctor` call this one with a dry run.
  - name: ping.a5-operator.io
    objectSelector:
      matchLabels: {a5-operator.io/ping: "true"}
    failurePolicy: Fail
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE], apiGroups: [a5-operator.io], apiVersions: [v1alpha1], resources: [ranktablechunks]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/ping") | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {{- include "a5.webhookMetadata" . | nindent 2 }}
webhooks:
  - name: jobs.a5-operator.io
    {{- $namespaces | nindent 4 }}
    # The label is on the pod template, where an objectSelector does not look.
    matchConditions:
      - name: labelled
        expression: object.?spec.?template.?metadata.?labels[?'a5-operator.io/managed'].orValue('') == 'true'
    # This only brings the news sooner. A workload that slips through is refused in its RankTable.
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs]}
      - {operations: [CREATE], apiGroups: [apps], apiVersions: [v1], resources: [statefulsets, deployments]}
    {{- include "a5.webhookClient" (dict "root" . "path" "/check") | nindent 4 }}
  # This one only warns. It admits everything, and is skipped if the operator is down or slow, or the condition errs.
  - name: mistakes.a5-operator.io
    {{- $namespaces | nindent 4 }}
    {{- $trace := "k.matches('(?i)^(a-?5[-_.]?(op|[a-z.]*/)|(a.?|.?5|5a)-operator|huawei.com/scheduler.softshare)')" }}
    {{- $kinds := dict
      "" "pods"
      "apps" "deployments, statefulsets, replicasets, daemonsets"
      "batch" "jobs, cronjobs"
      "batch.volcano.sh" "jobs"
      "jobset.x-k8s.io" "jobsets"
      "kubeflow.org" "pytorchjobs, mpijobs"
      "leaderworkerset.x-k8s.io" "leaderworkersets"
      "mindxdl.gitee.com" "ascendjobs"
      "ray.io" "rayclusters, rayjobs, rayservices"
      "trainer.kubeflow.org" "trainjobs, trainingruntimes, clustertrainingruntimes" }}
    # The parts are one condition, since the API server would evaluate each of several. In order: a workload's kind;
    # not a copy that a controller makes; an update that may bring a mistake; a key like ours. CEL has no recursion, so
    # each of the last lines searches one level deeper in the spec, as far as a pod's spec.
    matchConditions:
      - name: written-with-a-key-like-ours
        expression: >-
          (request.resource.group.contains('.')
            ? !request.resource.group.matches('([.]k8s[.]io|^kueue[.]x-k8s[.]io|^a5-operator[.]io)$')
            : request.resource.resource.matches('^(pods|replicationcontrollers|(cron)?jobs|deployments|[a-z]+sets)$')) &&
          [request.userInfo.username.matches('^system:(serviceaccount:|node:|kube-)')].all(program,
            object.metadata.?ownerReferences.orValue([]).exists(owner, owner.?controller.orValue(false))
              ? oldObject == null && !program && !object.metadata.ownerReferences.exists(owner,
                owner.apiVersion.matches('^({{ keys $kinds | compact | sortAlpha | join "|" }})/'))
              : oldObject == null || !program || request.resource.resource != 'pods' &&
                ['generation', 'labels', 'annotations'].exists(f, object.metadata[?f] != oldObject.metadata[?f])) &&
          (['labels', 'annotations'].exists(f, object.metadata[?f].orValue({}).exists(k, {{ $trace }})) ||
          has(object.spec) && [object.spec].exists(v,
          {{- range until 12 }}
          (type(v) == list ? v : type(v) == map && !('containers' in v) ? dyn(v.map(k, v[k])) : dyn([])).exists(v,
          type(v) == map && v.exists(k, {{ $trace }}) ||
          {{- end }}
          false{{ repeat 14 ")" }}
    failurePolicy: Ignore
    timeoutSeconds: 2
    rules:
      # A kind that we do not know can have any name.
      - {operations: [CREATE], apiGroups: ["*"], apiVersions: ["*"], resources: ["*"], scope: Namespaced}
      - {operations: [CREATE], apiGroups: [trainer.kubeflow.org], apiVersions: ["*"], resources: [clustertrainingruntimes]}
      {{- range $group, $resources := $kinds }}
      - {operations: [UPDATE], apiGroups: [{{ quote $group }}], apiVersions: ["*"], resources: [{{ $resources }}]}
      {{- end }}
    {{- include "a5.webhookClient" (dict "root" . "path" "/advise") | nindent 4 }}
