{{- with .Values.config }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: cnpg-nstance-config
  namespace: {{ $.Release.Namespace | quote }}
data:
  config.yaml: {{ kindIs "string" . | ternary . (toYaml .) | toJson }}
{{- end }}
