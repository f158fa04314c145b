{{- if and (eq .Values.cache.kind "shared") (not .Values.cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "lockstep.name" . }}
  labels: {{- include "lockstep.labels" . | nindent 4 }}
spec:
  accessModes: [{{ .Values.cache.accessMode }}]
  {{- include "lockstep.storage" .Values.cache | nindent 2 }}
{{- end }}
