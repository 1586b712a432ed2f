# Install into the CloudNativePG operator's namespace, once per Kubernetes cluster.

image:
  repository: cnpg-nstance
  # Empty is the chart's appVersion.
  tag: ""
imagePullSecrets: []

# The plugin's config (docs/configure.md), as a mapping or with --set-file config=FILE.
# Left empty, the ConfigMap cnpg-nstance-config is yours to create.
config:

# With false, the Secrets cnpg-nstance-server-tls and cnpg-nstance-client-tls are yours to create.
certManager:
  enabled: true

networkPolicy:
  enabled: true
  # The value of app.kubernetes.io/name on the operator's pods.
  operatorName: cloudnative-pg

replicas: 2
resources:
  requests: {cpu: 100m, memory: 256Mi}
nodeSelector: {}
tolerations: []
