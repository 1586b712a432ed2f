# The plugin's config: the content of config.yaml in the ConfigMap cnpg-nstance-config. See docs/configure.md.
cluster_id: prod
tenant: databases   # a new tenant needs NAT: see docs/install.md
shards:
  # Each host must be in its shard's certificate. For a shard made by Terraform, that is its leader IP.
  us-west-2a:
    registration_addr: a.nstance.example:8992
    operator_addr: a.nstance.example:8993
  us-west-2b:
    registration_addr: b.nstance.example:8992
    operator_addr: b.nstance.example:8993
  us-west-2c:
    registration_addr: c.nstance.example:8992
    operator_addr: c.nstance.example:8993

# The rest is optional.
defaults:
  template: postgres
  instanceType: r7g.large
  # subnetPool: private   # needed where the template has none, as under Terraform
  # maintenanceWindow: Sun 02:00-06:00 Europe/Berlin
# templates:
#   postgres: {revision: 2027-01}   # a change renews every VM of it
allow:
  templates: [postgres]
  instance_types: [r7g.large, r7g.xlarge, r7g.2xlarge]
limits:
  machines: 100
  machines_per_namespace: 12
