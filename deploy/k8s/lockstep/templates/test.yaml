{{- $tls := .Values.tls.existingSecret }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "lockstep.name" . }}-test
  labels:
    {{- include "lockstep.labels" . | nindent 4 }}
    app.kubernetes.io/component: test
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "lockstep.podBasics" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "lockstep.containerBasics" . | nindent 6 }}
      command: [python, -c, {{ include "lockstep.file" (list . "files/smoke.py") | toJson }}]
      env:
        - name: URL
          value: {{ include "lockstep.scheme" . }}://{{ include "lockstep.name" . }}:{{ .Values.ports.http }}
        {{- if or .Values.apiKey.value .Values.apiKey.existingSecret }}
        {{- include "lockstep.secretVariable" (list . "API_KEY" .Values.apiKey) | nindent 8 }}
        {{- end }}
        {{- if $tls }}
        - {name: TLS_CERT, value: /tls/tls.crt}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {cpu: 500m, memory: 128Mi}
  {{- if $tls }}
      volumeMounts:
        - {name: tls, mountPath: /tls, readOnly: true}
  volumes:
    - name: tls
      secret:
        secretName: {{ quote $tls }}
        items: [{key: tls.crt, path: tls.crt}]
  {{- end }}
