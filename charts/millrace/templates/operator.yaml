{{- if and .Values.sidecars.snapshots (not .Values.sidecars.enabled) }}
{{- fail "sidecars.snapshots needs sidecars.enabled, since the upstream provisioner is what restores them" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list . "operator") | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{ include "millrace.selector" "operator" }}
  template:
    metadata:
      {{- include "millrace.podMetadata" (list . "operator") | trim | nindent 6 }}
    spec:
      serviceAccountName: millrace-operator
      priorityClassName: {{ .Values.operator.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      enableServiceLinks: false
      # Process 1 would lose a SIGTERM that came before its handler, and run on for the whole grace period.
      shareProcessNamespace: true
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      affinity: {{ include "millrace.affinity" (list . .Values.operator.affinity) }}
      tolerations:
        {{- range .Values.operator.tolerations }}
        - {{ toJson . }}
        {{- end }}
        - {key: millrace.dev/not-ready, operator: Exists}
        - {key: startup-taint.cluster-autoscaler.kubernetes.io/millrace, operator: Exists}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{ include "millrace.selector" "operator" }}
      containers:
        - name: operator
          command:
            - millrace
            - operator
            - --namespace={{ .Release.Namespace }}
            - --identity=$(POD_NAME)
            - --image={{ include "millrace.image" . }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --run-dir={{ .Values.csi.runDir }}
            {{- /* The kubelet would expand a $(NAME) in the values. */}}
            - {{ include "millrace.podOptions" . | replace "$" "$$" | printf "--pods=%s" | quote }}
            - --csi-socket=/csi/csi.sock
            - --metrics-address=[::]:7402
            - --relay-address=[::]:7403
            {{- if .Values.sidecars.enabled }}
            - --sidecars
            {{- end }}
          {{- include "millrace.container" (list . "operator") | nindent 10 }}
          securityContext: {{- include "millrace.unprivileged" . | nindent 12 }}
          volumeMounts:
            - {name: csi, mountPath: /csi}
            - {name: metrics-token, mountPath: /etc/millrace/metrics, readOnly: true}
        {{- if .Values.sidecars.enabled }}
        {{- $images := dict "provisioner" .Values.sidecars.provisionerImage "resizer" .Values.sidecars.resizerImage }}
        {{- if .Values.sidecars.snapshots }}
        {{- $images = set $images "snapshotter" .Values.sidecars.snapshotterImage }}
        {{- end }}
        {{- range $name, $image := $images }}
        - name: {{ $name }}
          image: {{ include "millrace.mirrored" (list $ $image) | quote }}
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=30s{{ if eq $name "snapshotter" }}, --extra-create-metadata{{ end }}]
          securityContext:
            {{- include "millrace.unprivileged" . | nindent 12 }}
            {{- /* Their images name no user, and they must share the operator's. OpenShift assigns one to all. */}}
            {{- if not ($.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
            runAsUser: 65534
            runAsGroup: 65534
            {{- end }}
          resources: {{ $.Values.sidecars.resources | default dict | toJson }}
          volumeMounts: [{name: csi, mountPath: /csi}]
        {{- end }}
        {{- end }}
      volumes:
        - {name: csi, emptyDir: {}}
        - {{ include "millrace.metricsToken" . }}
---
# `kubectl millrace top` and `profile` read the daemons' metrics through this.
apiVersion: v1
kind: Service
metadata:
  name: millrace-relay
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list . "operator") | nindent 2 }}
spec:
  selector: {{ include "millrace.selector" "operator" }}
  ports: [{name: http, port: 7403}]
{{- if ne (toString .Values.operator.podDisruptionBudget) "false" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace }}
  {{- include "millrace.metadata" (list . "operator") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ include "millrace.selector" "operator" }}
{{- end }}
