# Roles for people. The chart binds none of them.
{{- range $name, $verbs := dict "editor" "get, list, watch, create, update, patch, delete, deletecollection" "viewer" "get, list, watch" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-dataset-{{ $name }}
  {{- $labels := dict }}
  {{- range ternary (list "admin" "edit") (list "view") (eq $name "editor") }}
  {{- $_ := set $labels (printf "rbac.authorization.k8s.io/aggregate-to-%s" .) (toString $.Values.rbac.aggregate) }}
  {{- end }}
  {{- include "millrace.metadata" (list $ "rbac" $labels) | nindent 2 }}
rules:
  - {apiGroups: [storage.millrace.dev], resources: [{{ include "millrace.namespacedKinds" $ }}], verbs: [{{ $verbs }}]}
{{- end }}
---
# For `kubectl millrace top` and `profile`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: millrace-observer
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list . "rbac") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [millrace-metrics], verbs: [get]}
  # The relay only reads. The verb is create because the token is posted to it.
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["millrace-relay:http"], verbs: [create]}
