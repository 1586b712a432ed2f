{{- /* `helm upgrade --reuse-values` from a chart without these values leaves them undefined. */}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $labels := merge (dict "app.kubernetes.io/name" "cnpg-nstance") ($monitoring.labels | default dict) }}
{{- if $monitoring.podMonitor }}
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
{{- if $monitoring.alerts }}
{{- $rules := .Files.Get "files/rules.yaml" | fromYaml }}
{{- $_ := set $rules.metadata "namespace" .Release.Namespace }}
{{- $_ := set $rules.metadata "labels" $labels }}
---
{{ toYaml $rules }}
{{- end }}
