{{/*
There is one CSI driver name, so one release for each Kubernetes cluster; object names are fixed.

`helm upgrade --reuse-values` gives a template none of the values that an earlier chart lacked, so each may be missing.

The helpers that take a list take the root context, and then the component's name.
*/}}

{{/* The labels that select a component's pods. A selector cannot be changed. */}}
{{- define "millrace.selector" -}}
{{ dict "app.kubernetes.io/name" "millrace" "app.kubernetes.io/component" . | toJson }}
{{- end }}

{{/* An object's labels. A third item gives further ones. */}}
{{- define "millrace.labels" -}}
{{- $root := first . }}
{{- $labels := merge (include "millrace.selector" (index . 1) | fromJson) (dict
  "app.kubernetes.io/instance" $root.Release.Name
  "app.kubernetes.io/version" $root.Chart.AppVersion
  "app.kubernetes.io/part-of" "millrace"
  "app.kubernetes.io/managed-by" $root.Release.Service
  "helm.sh/chart" (printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_")) }}
{{- merge $labels (slice . 2 | first | default dict) ($root.Values.commonLabels | default dict) | toJson }}
{{- end }}

{{/* An object's labels and annotations. */}}
{{- define "millrace.metadata" -}}
labels: {{ include "millrace.labels" . }}
{{- with (first .).Values.commonAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* The metadata of the operator's or the plugin's pods. */}}
{{- define "millrace.podMetadata" -}}
{{- $values := (first .).Values }}
{{- $own := get $values (last .) }}
labels: {{ include "millrace.labels" (append . $own.podLabels) }}
annotations: {{ merge dict ($own.podAnnotations | default dict) ($values.commonAnnotations | default dict) | toJson }}
{{- end }}

{{/* An image's name, in global.imageRegistry if that is set. It takes the root context and the name. */}}
{{- define "millrace.mirrored" -}}
{{- $name := last . }}
{{- with ((first .).Values.global).imageRegistry }}
{{- $name = printf "%s/%s" (trimSuffix "/" .) (regexReplaceAll "^(localhost|[^/]*[.:][^/]*)/" $name "") }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "millrace.image" -}}
{{ include "millrace.mirrored" (list . .Values.image.repository) }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{- define "millrace.architectures" -}}
{{ .Values.image.architectures | default (list "amd64" "arm64") | toJson }}
{{- end }}

{{/* An affinity that also keeps a pod to the nodes that can run the image. It takes the root context and the affinity. */}}
{{- define "millrace.affinity" -}}
{{- $affinity := last . | default dict | deepCopy }}
{{- $platform := list
  (dict "key" "kubernetes.io/os" "operator" "In" "values" (list "linux"))
  (dict "key" "kubernetes.io/arch" "operator" "In" "values" (include "millrace.architectures" (first .) | fromJsonArray)) }}
{{- $terms := (($affinity.nodeAffinity).requiredDuringSchedulingIgnoredDuringExecution).nodeSelectorTerms | default (list dict) }}
{{- range $terms }}
{{- $_ := set . "matchExpressions" (concat (.matchExpressions | default list) $platform) }}
{{- end }}
{{- $required := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" $terms) }}
{{- merge (dict "nodeAffinity" $required) $affinity | toJson }}
{{- end }}

{{/* What the operator's and the plugin's containers have in common. */}}
{{- define "millrace.container" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
image: {{ include "millrace.image" $root | quote }}
imagePullPolicy: {{ $root.Values.image.pullPolicy }}
env:
  {{- if not (contains "\"name\":\"RUST_LOG\"" (toJson $own.env)) }}
  - {name: RUST_LOG, value: {{ $root.Values.logLevel | quote }}}
  {{- end }}
  - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
  - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  {{- range $own.env }}
  - {{ toJson . }}
  {{- end }}
resources: {{ toJson $own.resources }}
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

{{/* It names no user, so that OpenShift can assign one. Elsewhere the image's user applies. */}}
{{- define "millrace.unprivileged" -}}
runAsNonRoot: true
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* The resources that a namespace's users make. */}}
{{- define "millrace.namespacedKinds" -}}
datasets, snapshots, snapshotschedules, volumegrants, sharedvolumes, backups, restores
{{- end }}
