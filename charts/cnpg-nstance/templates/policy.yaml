{{- if .Values.resizePolicy.enabled }}
{{ .Files.Get "files/policy.yaml" }}
{{- end }}
