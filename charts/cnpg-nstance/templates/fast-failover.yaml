{{- if (.Values.fastFailover | default dict).enabled }}
{{ .Files.Get "files/fast-failover.yaml" | replace "namespace: cnpg-system" (printf "namespace: %q" .Release.Namespace) }}
{{- end }}
