{{- if .Values.prometheusRule.enabled }}
{{- $rules := include "lockstep.file" (list . "files/alerts.yaml") | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lockstep.name" . }}
  labels: {{- merge (include "lockstep.labels" . | fromYaml) .Values.prometheusRule.labels | toYaml | nindent 4 }}
spec:
  {{- /* A rule's own namespace does not limit what its query sees. */}}
  {{- range $rules.groups }}
  {{- range .rules }}
  {{- $_ := set . "expr" (replace `job=~".+"` (include "lockstep.matchers" $) .expr) }}
  {{- end }}
  {{- end }}
  groups: {{- toYaml $rules.groups | nindent 4 }}
{{- end }}
