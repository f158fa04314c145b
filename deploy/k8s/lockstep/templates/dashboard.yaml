{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lockstep.name" . }}-dashboard
  labels: {{- merge (include "lockstep.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  lockstep.json: {{ include "lockstep.file" (list . "files/dashboard.json") | toJson }}
{{- end }}
