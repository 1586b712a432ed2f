{{- if (.Values.resizePolicy | default dict).enabled }}
{{ .Files.Get "files/policy.yaml" }}
{{- end }}
