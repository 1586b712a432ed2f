{{- with .Values.config }}
{{- /* Helm sorts a mapping's keys, while under `namespaces` the first match wins. Two keys are known to
match different namespaces only if they differ before the first wildcard of either. */}}
{{- if and (kindIs "map" .) (kindIs "map" .namespaces) }}
{{- $keys := keys .namespaces | sortAlpha }}
{{- range $pattern := $keys }}
{{- $start := regexFind "^[^*?[]*" $pattern }}
{{- range $other := without $keys $pattern }}
{{- if and (ne $start $pattern) (hasPrefix $start $other) }}
{{- fail (printf "config.namespaces has %q and %q, which may match the same namespace. The first match wins, but Helm sorts a mapping's keys. Pass the config as text, with --set-file config=FILE." $pattern $other) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: cnpg-nstance-config
  namespace: {{ $.Release.Namespace | quote }}
data:
  config.yaml: {{ kindIs "string" . | ternary . (toYaml .) | toJson }}
{{- end }}
