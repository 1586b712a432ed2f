apiVersion: v1
kind: ServiceAccount
metadata:
  name: cnpg-nstance
  namespace: cnpg-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance
rules:
  - apiGroups: [cnpg.nstance.dev]
    resources: [postgresmachines]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [cnpg.nstance.dev]
    resources: [postgresmachines/status]
    verbs: [patch]
  - apiGroups: [cnpg.nstance.dev]
    resources: [postgreshistories]
    verbs: [get, list, create, update]
  # The config's allow lists, for the admission policy. Kubernetes cannot limit `create` by name.
  - apiGroups: [cnpg.nstance.dev]
    resources: [parameterrules]
    verbs: [create]
  - apiGroups: [cnpg.nstance.dev]
    resources: [parameterrules]
    resourceNames: [cnpg-nstance]
    verbs: [get, update]
  # `patch` only fences an instance while it is stopped, and notes a surge.
  - apiGroups: [postgresql.cnpg.io]
    resources: [clusters]
    verbs: [get, list, watch, patch]
  # For a surge, which also rescues the only copy on a local volume.
  - apiGroups: [postgresql.cnpg.io]
    resources: [clusters/scale]
    verbs: [patch]
  # For the Settled condition, and to end CloudNativePG's wait for a restarting primary whose local volume is gone.
  - apiGroups: [postgresql.cnpg.io]
    resources: [clusters/status]
    verbs: [patch]
  # For pausePoolers.
  - apiGroups: [postgresql.cnpg.io]
    resources: [poolers]
    verbs: [list, watch, patch]
  - apiGroups: [postgresql.cnpg.io]
    resources: [backups]
    verbs: [list, watch]
  # No failover is hastened while the primary, or its kubelet, still renews its Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get]
  # Label, taint and cordon our Nodes, and remove those whose VM is gone.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, patch, delete]
  # Lift scheduling gates, and stop pods in a move. `create` is for a dry run of the next pod before a stop: the policy
  # at the end of this file refuses any other.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Deleting these two rebuilds a replica whose node-local volume cannot follow it. `create` replaces the claim of a
  # temporary tablespace. `patch` lets CloudNativePG pass over an instance that has no VM.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list, watch, delete]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list, watch]
  # No VM goes before its volumes have detached. `delete` frees those of a lost VM whose Node is gone.
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [list, watch, delete]
  # No instance moves to a Node before its storage driver runs there.
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  # Where Longhorn and Mayastor keep their data. Without these, every VM that has run their driver is kept.
  - apiGroups: [longhorn.io]
    resources: [replicas]
    verbs: [list, watch]
  - apiGroups: [openebs.io]
    resources: [diskpools]
    verbs: [list, watch]
  # No move starts while a namespace or our CRD is being deleted.
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [postgresmachines.cnpg.nstance.dev]
    verbs: [get]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: cnpg-nstance
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: cnpg-nstance
subjects:
  - kind: ServiceAccount
    name: cnpg-nstance
    namespace: cnpg-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cnpg-nstance
  namespace: cnpg-system
rules:
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [nstance-cluster-ca]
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
    resourceNames: [cnpg-nstance]
    verbs: [get, update]
  # Whoever holds this one owns the shards' event streams.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [nstance-operator-leader-election]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cnpg-nstance
  namespace: cnpg-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: cnpg-nstance
subjects:
  - kind: ServiceAccount
    name: cnpg-nstance
    namespace: cnpg-system
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-dry-runs
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [pods]
  matchConditions:
    # In whichever namespace the plugin is installed.
    - name: by-the-plugin
      expression: >-
        request.userInfo.username.startsWith('system:serviceaccount:') &&
        request.userInfo.username.endsWith(':cnpg-nstance')
  validations:
    - expression: request.dryRun
      message: cnpg-nstance may create pods only as a dry run
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-dry-runs
spec:
  policyName: cnpg-nstance-dry-runs
  validationActions: [Deny]
