{{- if and .Values.sidecars.snapshots (not .Values.sidecars.enabled) }}
{{- fail "sidecars.snapshots needs sidecars.enabled, since the upstream provisioner is what restores them" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "millrace.labels" "operator" | nindent 4 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  selector:
    matchLabels: {{- include "millrace.labels" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "millrace.labels" "operator" | nindent 8 }}
    spec:
      serviceAccountName: millrace-operator
      priorityClassName: {{ .Values.operator.priorityClassName | quote }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      enableServiceLinks: false
      # Process 1 would lose a SIGTERM that came before its handler, and run on for the whole grace period.
      shareProcessNamespace: true
      nodeSelector: {{ toJson .Values.operator.nodeSelector }}
      tolerations: {{ append .Values.operator.tolerations (dict "key" "millrace.dev/not-ready" "operator" "Exists") | toJson }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "millrace.labels" "operator" | nindent 14 }}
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
            - {{ printf "--pods=%s" (set (deepCopy .Values.dataPlane) "imagePullSecrets" .Values.image.pullSecrets | toJson) | quote }}
            - --csi-socket=/csi/csi.sock
            - --metrics-address=0.0.0.0:7402
            - --relay-address=0.0.0.0:7403
            {{- if .Values.sidecars.enabled }}
            - --sidecars
            {{- end }}
          {{- include "millrace.container" . | nindent 10 }}
          {{- include "millrace.unprivileged" . | nindent 10 }}
          resources: {{ toJson .Values.operator.resources }}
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
          image: {{ $image | quote }}
          args: [--csi-address=/csi/csi.sock, --leader-election, --timeout=30s]
          {{- include "millrace.unprivileged" . | nindent 10 }}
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
  labels: {{- include "millrace.labels" "operator" | nindent 4 }}
spec:
  selector: {{- include "millrace.labels" "operator" | nindent 4 }}
  ports: [{name: http, port: 7403}]
