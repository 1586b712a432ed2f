# Generated from manifests/rbac/team.yaml by 'make copies'.
# What an application team needs for `status`, `wait`, `plan`, `history` and `replace` in its own namespace.
# Nobody is bound to these until you do it: see docs/fleet.md.
# Give this one by a RoleBinding, in the team's namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance-team
rules:
  # `patch` is for `replace`, and the policy at the end of this file allows no other use of it.
  - apiGroups: [cnpg.nstance.dev]
    resources: [postgresmachines]
    verbs: [get, list, watch, patch]
  - apiGroups: [cnpg.nstance.dev]
    resources: [postgreshistories]
    verbs: [get, list, watch]
  - apiGroups: [postgresql.cnpg.io]
    resources: [clusters, backups, poolers]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods, persistentvolumeclaims]
    verbs: [list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list]
---
# Give this one by a ClusterRoleBinding. It only reads. A Node's annotations tell whose VM it is, and its settings.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: cnpg-nstance-team-shared
rules:
  # `plan` works out from these where each instance can go.
  - apiGroups: [""]
    resources: [nodes, persistentvolumes]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, volumeattachments]
    verbs: [list]
  # Its UID tells the plugin's own PostgresMachines from copies.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cnpg-nstance-config]
    verbs: [get]
  # Whether the plugin is at work.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cnpg-nstance]
    verbs: [get, list]
---
# Whoever could edit a PostgresMachine at will could make it name another team's VM.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-team
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [cnpg.nstance.dev]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [postgresmachines]
  matchConditions:
    # The plugin, administrators and the garbage collector may.
    - name: by-someone-who-may-not-patch-its-status
      expression: >-
        !authorizer.group('cnpg.nstance.dev').resource('postgresmachines').subresource('status')
        .namespace(request.namespace).check('patch').allowed()
  variables:
    - name: annotations
      expression: "[oldObject, object].map(each, each.metadata.?annotations.orValue({}))"
    - name: keepsSpec
      expression: |-
        [oldObject, object].all(each, each.spec.all(key, key in ['replace', 'assumeLost'] ||
          oldObject.spec[?key] == object.spec[?key]))
    - name: keepsAnnotations
      expression: |-
        variables.annotations.all(each, each.all(key, key == 'cnpg.nstance.dev/replace' ||
          variables.annotations[0][?key] == variables.annotations[1][?key]))
    - name: keepsTheRest
      expression: |-
        oldObject.metadata.?labels == object.metadata.?labels &&
        oldObject.metadata.?finalizers == object.metadata.?finalizers &&
        oldObject.metadata.?ownerReferences == object.metadata.?ownerReferences
  validations:
    - expression: variables.keepsSpec && variables.keepsAnnotations && variables.keepsTheRest
      message: You may change a PostgresMachine only with `cnpg-nstance replace`
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-team
spec:
  policyName: cnpg-nstance-team
  validationActions: [Deny]
