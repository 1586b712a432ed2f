apiVersion: v1
kind: ServiceAccount
metadata:
  name: cnpg-nstance-cluster-api
  namespace: cnpg-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance-cluster-api
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [nstancemachinepools, nstanceshardgroups, nstancemachines]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [nstanceclusters]
    verbs: [get, list, watch, create]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources:
      - nstanceclusters/status
      - nstancemachinepools/status
      - nstanceshardgroups/status
      - nstancemachines/status
    verbs: [patch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters]
    verbs: [get, list, watch, create]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinepools]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters/status, machines/status]
    verbs: [patch]
  # Reserve and cordon Nodes, and remove those whose VM is gone.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods/eviction, pods/binding]
    verbs: [create]
  # An on-demand Pod's VM starts in the zone of its volumes.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # No VM goes while it holds a local volume.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cnpg-nstance-cluster-api
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cnpg-nstance-cluster-api
subjects:
  - kind: ServiceAccount
    name: cnpg-nstance-cluster-api
    namespace: cnpg-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cnpg-nstance-cluster-api
  namespace: cnpg-system
rules:
  # Change this name to CLUSTER_ID--TENANT-kubeconfig, with the values from your config.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [prod--default-kubeconfig]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [nstance-capi-workload]
    verbs: [create]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nstance-cluster-ca, kube-root-ca.crt]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [nstance-operator-nonce]
    verbs: [get]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [nstance-operator-cert, nstance-operator-key]
    verbs: [get, update]
  # Kubernetes cannot limit `create` by name.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nstance-operator-leader-election]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cnpg-nstance-cluster-api
  namespace: cnpg-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cnpg-nstance-cluster-api
subjects:
  - kind: ServiceAccount
    name: cnpg-nstance-cluster-api
    namespace: cnpg-system
---
# The account in the kubeconfig that Cluster API gets for this cluster.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: nstance-capi-workload
  namespace: cnpg-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance-capi-workload
rules:
  # It annotates a pool's Nodes, and deletes those that leave the pool.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
  - nonResourceURLs: [/]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cnpg-nstance-capi-workload
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cnpg-nstance-capi-workload
subjects:
  - kind: ServiceAccount
    name: nstance-capi-workload
    namespace: cnpg-system
