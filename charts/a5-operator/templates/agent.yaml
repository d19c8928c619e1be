{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "agent" }}
{{- $kubelet := .Values.agent.kubeletRoot }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: a5-operator-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
data:
  agent.yaml: | {{- include "a5.agentConfig" . | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: a5-operator-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: {{ .Values.agent.maxUnavailable }}}
  selector:
    matchLabels: {{- include "a5.selector" $us | nindent 6 }}
  template:
    metadata:
      labels: {{- include "a5.labels" $us | nindent 8 }}
      annotations:
        a5-operator.io/config-checksum: {{ include "a5.agentConfig" . | sha256sum | quote }}
    spec:
      serviceAccountName: a5-operator-agent
      priorityClassName: system-node-critical
      # RoCE addresses are those of the host's NICs.
      hostNetwork: true
      {{- if include "a5.hotReset" . }}
      # Before a reset, the driver finds the host's log collector with ps, and ends it.
      hostPID: true
      {{- end }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      nodeSelector: {{- toYaml .Values.agent.nodeSelector | nindent 8 }}
      # This label stops the agent on a node, so that the driver can be replaced.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{key: a5-operator.io/paused, operator: NotIn, values: ["true"]}]
      {{- /* Only an agent removes the taint that a killed `a5ctl validate` has left, so that one must not keep it away. */}}
      {{- $tolerations := .Values.agent.tolerations | default list }}
      {{- if not (has (dict "operator" "Exists") $tolerations) }}
        {{- $tolerations = append $tolerations (dict "key" "a5-operator.io/validation" "operator" "Exists") }}
      {{- end }}
      tolerations: {{- toYaml $tolerations | nindent 8 }}
      containers:
        - name: agent
          {{- include "a5.image" . | nindent 10 }}
          command: [a5ctl, agent]
          args:
            - --node=$(NODE_NAME)
            - --host-root=/host
            - --device-plugins=/device-plugins
            - --pod-resources=/pod-resources
            - --state=/state
            - --config=/etc/a5-operator/agent.yaml
            - --address=$(HOST_IP)
            - --heartbeat-seconds={{ .Values.agent.heartbeatSeconds }}
            {{- include "a5.logFlags" . | nindent 12 }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.hostIP}}
          {{- with int .Values.agent.metricsPort }}
          # A declared port, or a liveness probe, would stop the plugin on a node where that port is taken.
          readinessProbe:
            httpGet: {path: /readyz, port: {{ . }}}
            periodSeconds: 10
            timeoutSeconds: 5
          {{- end }}
          # The default lies in /dev, which is the host's here.
          terminationMessagePath: /etc/termination-log
          resources: {{- toYaml .Values.agent.resources | nindent 12 }}
          securityContext:
            # The driver refuses some calls to anyone but root in a privileged container.
            privileged: true
            runAsUser: 0
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: config, mountPath: /etc/a5-operator, readOnly: true}
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: device-plugins, mountPath: /device-plugins}
            - {name: pod-resources, mountPath: /pod-resources, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: dev, mountPath: /dev}
            {{- if and .Values.sharing.enabled .Values.sharing.library }}
            - {name: run, mountPath: /host/run/a5-operator}
            {{- end }}
      # docs/concepts/security.md gives the reason for each.
      volumes:
        - name: config
          configMap: {name: a5-operator-agent}
        # The agent looks for files that a node may lack. Mounting each by name would create the missing
        # ones as directories, and a directory at /etc/hccl_rootinfo.json is fatal to HCCL.
        - name: host
          hostPath: {path: /, type: Directory}
        - name: device-plugins
          hostPath: {path: {{ printf "%s/device-plugins" $kubelet | quote }}, type: Directory}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $kubelet | quote }}, type: Directory}
        - name: state
          hostPath: {path: {{ .Values.agent.stateDirectory | quote }}, type: DirectoryOrCreate}
        # A container's own /dev is a copy from its start, and would miss a driver that loads later.
        - name: dev
          hostPath: {path: /dev, type: Directory}
        {{- if and .Values.sharing.enabled .Values.sharing.library }}
        # The file through which the containers of a shared NPU take turns must be on tmpfs.
        - name: run
          hostPath: {path: /run/a5-operator, type: DirectoryOrCreate}
        {{- end }}
