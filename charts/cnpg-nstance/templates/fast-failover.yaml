{{- if .Values.fastFailover.enabled }}
{{ .Files.Get "files/fast-failover.yaml" | replace "namespace: cnpg-system" (printf "namespace: %q" .Release.Namespace) }}
{{- end }}
