{{- if .Values.resizePolicy.enabled }}
{{ .Files.Get "files/resize-policy.yaml" }}
{{- end }}
