# Install into the CloudNativePG operator's namespace, once per Kubernetes cluster.

image:
  repository: cnpg-nstance
  # Empty is the chart's appVersion.
  tag: ""
  # sha256:..., which then decides instead of the tag.
  digest: ""
  pullPolicy: ""
imagePullSecrets: []

# The plugin's config (docs/configure.md), as a mapping or with --set-file config=FILE.
# A mapping loses its order, so patterns under `namespaces` that may overlap need the file.
# Left empty, the ConfigMap cnpg-nstance-config is yours to create.
config:

# With false, the Secrets cnpg-nstance-server-tls and cnpg-nstance-client-tls are yours to create.
certManager:
  enabled: true

networkPolicy:
  enabled: true
  # The value of app.kubernetes.io/name on the operator's pods.
  operatorName: cloudnative-pg

# Saves 15 s of a failover, by the permission to empty a dead primary's Lease (docs/install.md).
fastFailover:
  enabled: true

# Refuses one edit that changes a Cluster's VMs and lowers max_connections or its like (docs/install.md).
resizePolicy:
  enabled: false

# Both need the Prometheus operator's CRDs.
monitoring:
  podMonitor: false
  alerts: false
  # Those that your Prometheus selects.
  labels: {}

replicas: 2
# Better no limits: a throttled or killed plugin holds up every failover.
resources:
  requests: {cpu: 100m, memory: 256Mi}
nodeSelector: {}
tolerations: []
podLabels: {}
podAnnotations: {}
dnsConfig: {}
# Further flags of `serve`, such as --log-level=debug, and entries of the container's env.
extraArgs: []
extraEnv: []

# Each of these replaces the chart's own as a whole.
# Ours is a high class that the chart makes.
priorityClassName: ""
# Ours prefer different Nodes, and different zones.
affinity: {}
topologySpreadConstraints: []
# Ours meet the restricted Pod Security profile, as user and group 10001.
podSecurityContext: {}
securityContext: {}
