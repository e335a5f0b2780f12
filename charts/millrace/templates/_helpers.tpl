{{/* There is one CSI driver name, so one release for each Kubernetes cluster; object names are fixed. */}}
{{- define "millrace.labels" -}}
app.kubernetes.io/name: millrace
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "millrace.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* What the operator's and the plugin's containers have in common. */}}
{{- define "millrace.container" -}}
image: {{ include "millrace.image" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
env:
  - {name: RUST_LOG, value: {{ .Values.logLevel | quote }}}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
ports:
  - {name: metrics, containerPort: 7402}
livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 10, failureThreshold: 6}
readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5, periodSeconds: 2}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The operator makes this Secret. Until it has, /metrics refuses everyone. */}}
{{- define "millrace.metricsToken" -}}
{name: metrics-token, secret: {secretName: millrace-metrics, optional: true}}
{{- end }}

{{- define "millrace.unprivileged" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
