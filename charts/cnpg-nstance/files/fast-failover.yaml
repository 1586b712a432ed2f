# Generated from manifests/fast-failover/rbac.yaml by 'make copies'.
# Lets the plugin empty a dead primary's Lease, which a replica would otherwise wait 15 s for.
# Kubernetes cannot limit the right to those Leases: it covers every controller's and every Node's.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance-fast-failover
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cnpg-nstance-fast-failover
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cnpg-nstance-fast-failover
subjects:
  - kind: ServiceAccount
    name: cnpg-nstance
    namespace: cnpg-system
