{{- include "a5.complete" . }}
{{- $us := dict "root" . "component" "operator" }}
{{- $issuer := .Values.certManager.issuerRef | default dict }}
{{- if .Values.certManager.enabled }}
{{- if not (.Capabilities.APIVersions.Has "cert-manager.io/v1") }}
{{- fail "certManager.enabled needs cert-manager, whose CRDs (cert-manager.io/v1) this cluster lacks: install it first, or set the value to false. With `helm template`, pass --api-versions cert-manager.io/v1" }}
{{- end }}
{{- $hours := mulf .Values.operator.certificateDays 24 | int }}
{{- if lt $hours 1 }}
{{- fail "operator.certificateDays is less than an hour, which cert-manager refuses: raise it" }}
{{- end }}
{{- if and $issuer (not $issuer.name) }}
{{- fail "certManager.issuerRef has no name: name your issuer, or leave issuerRef empty" }}
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: a5-operator-webhook
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  secretName: {{ include "a5.webhookSecret" . }}
  dnsNames: [a5-operator.{{ .Release.Namespace }}.svc]
  duration: {{ $hours }}h0m0s
  usages: [digital signature, key encipherment, server auth]
  privateKey: {rotationPolicy: Always}
  issuerRef: {{ $issuer | default (dict "name" "a5-operator-ca") | toJson }}
{{- if not $issuer }}
---
# The certificate comes from a CA of its own, so that a renewal does not change what the API server has to trust.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: a5-operator-ca
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  ca: {secretName: a5-operator-ca}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: a5-operator-ca
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  secretName: a5-operator-ca
  isCA: true
  commonName: a5-operator-ca
  # A renewed CA reaches the webhooks only with the next certificate, so it lives far longer than one, and keeps its key.
  duration: {{ mul $hours 10 }}h0m0s
  privateKey: {rotationPolicy: Never}
  issuerRef: {name: a5-operator-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: a5-operator-self-signed
  namespace: {{ .Release.Namespace }}
  labels: {{- include "a5.labels" $us | nindent 4 }}
spec:
  selfSigned: {}
{{- end }}
{{- end }}
