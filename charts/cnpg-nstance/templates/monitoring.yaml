{{- $labels := merge (dict "app.kubernetes.io/name" "cnpg-nstance") (.Values.monitoring.labels | default dict) }}
{{- if .Values.monitoring.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: cnpg-nstance
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
  podMetricsEndpoints:
    - port: metrics
      # Or the plugin's own namespace would replace that of the Cluster in each series.
      honorLabels: true
{{- end }}
{{- if .Values.monitoring.alerts }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- $_ := set $rules.metadata "namespace" .Release.Namespace }}
{{- $_ := set $rules.metadata "labels" $labels }}
---
{{ toYaml $rules }}
{{- end }}
