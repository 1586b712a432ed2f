# One for each install. The one that selects nothing does no harm.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: cnpg-nstance
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
  podMetricsEndpoints:
    - port: metrics
      # Or the plugin's own namespace would replace that of the Cluster in each series.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: cnpg-nstance-sidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cloudnative-pg
  podMetricsEndpoints:
    - port: nstance-metrics
      honorLabels: true
