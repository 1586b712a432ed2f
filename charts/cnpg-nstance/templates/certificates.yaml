{{- if .Values.certManager.enabled }}
{{ .Files.Get "files/certificates.yaml" | replace "\nmetadata:\n" (printf "\nmetadata:\n  namespace: %q\n" .Release.Namespace) }}
{{- end }}
