{{- $kinds := splitList ", " (include "millrace.namespacedKinds" .) -}}
# Only the operator talks to the API server. Server-side apply needs both create and patch. Under
# OwnerReferencesPermissionEnforcement, as on OpenShift, changing the owners of an object needs delete.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list $ "operator") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: millrace-operator
  {{- include "millrace.metadata" (list $ "operator") | nindent 2 }}
rules:
  - {apiGroups: [storage.millrace.dev], resources: [storageclusters, {{ join ", " $kinds }}], verbs: [get, list, watch]}
  - {apiGroups: [storage.millrace.dev], resources: [storageclusters/status, {{ join "/status, " $kinds }}/status], verbs: [patch]}
  # For schedules and Backups.
  - {apiGroups: [storage.millrace.dev], resources: [snapshots], verbs: [create, delete]}
  # For the finalizer of a StorageCluster that is to be erased.
  - {apiGroups: [storage.millrace.dev], resources: [storageclusters], verbs: [patch]}
  # Helm neither upgrades these nor adds new ones.
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [storageclusters.storage.millrace.dev, {{ join ".storage.millrace.dev, " $kinds }}.storage.millrace.dev]
    verbs: [get, create, patch]
  # patch labels the nodes that run etcd or hold a Dataset, and lifts the start-up taint.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses], verbs: [get, create, patch, delete]}
  - {apiGroups: [storage.k8s.io], resources: [csinodes, volumeattributesclasses], verbs: [get]}
  # To say that a grant names a namespace which does not exist.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims/status], verbs: [patch]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, patch, delete]}
  # To say why an import's pod does not start, and to see whether a Dataset is in use or its source is being written.
  - {apiGroups: [""], resources: [pods, events], verbs: [list]}
  # To keep a namespace within its quota, and to give its Jobs the limits that it demands.
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [limitranges], verbs: [list]}
  # One Secret in each namespace that has Datasets or Backups, and no other.
  - {apiGroups: [""], resources: [secrets], resourceNames: [millrace-import-tokens], verbs: [create, patch, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
  {{- if .Values.sidecars.enabled }}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [update]}
  - {apiGroups: [""], resources: [pods], verbs: [watch]}
  # The provisioner reads the node that the scheduler chose for a WaitForFirstConsumer claim.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
  - {apiGroups: [storage.k8s.io], resources: [storageclasses, csinodes, volumeattributesclasses], verbs: [get, list, watch]}
  {{- end }}
  {{- if .Values.sidecars.snapshots }}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshots, volumesnapshotclasses], verbs: [get, list, watch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [snapshot.storage.k8s.io], resources: [volumesnapshotcontents/status], verbs: [update, patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list $ "operator") | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get, list, create, patch, update, delete]}
  - {apiGroups: [""], resources: [secrets, services, configmaps], verbs: [get, create, patch, update, delete]}
  # To restart outdated pods in a safe order, and to guard nodes against unsafe drains.
  - {apiGroups: [""], resources: [pods], verbs: [get, watch, create, patch, delete]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [get, create, patch, update, delete]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, patch, update]}
  # To tell the Prometheus Operator that the metrics' token has been made or replaced.
  - {apiGroups: [monitoring.coreos.com], resources: [podmonitors], resourceNames: [millrace], verbs: [patch]}
{{- range list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ . }}Binding
metadata:
  name: millrace-operator
  {{- if eq . "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
  {{- include "millrace.metadata" (list $ "operator") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ . }}, name: millrace-operator}
subjects: [{kind: ServiceAccount, name: millrace-operator, namespace: {{ $.Release.Namespace }}}]
{{- end }}
