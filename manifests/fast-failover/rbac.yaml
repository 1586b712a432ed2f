# Lets the plugin empty a dead primary's Lease, which a replica would otherwise wait 15 s for.
# RBAC cannot limit `patch` to those Leases, so the policy does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-fast-failover
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [coordination.k8s.io]
        apiVersions: [v1]
        operations: [CREATE, UPDATE]
        resources: [leases]
  matchConditions:
    # In whichever namespace the plugin is installed. Every Lease write passes here, so this must never fail.
    - name: by-the-plugin
      expression: >-
        has(request.userInfo.username) &&
        request.userInfo.username.startsWith('system:serviceaccount:') &&
        request.userInfo.username.endsWith(':cnpg-nstance')
  variables:
    # Its Roles give it `update` on its own Leases alone. A namesake account keeps what its own roles allow.
    - name: isItsOwn
      expression: authorizer.requestResource.check('update').allowed()
    - name: isAClusters
      expression: |-
        oldObject != null && has(oldObject.metadata.ownerReferences) &&
        oldObject.metadata.ownerReferences.exists(owner,
          has(owner.controller) && owner.controller && owner.name == request.name &&
          owner.kind == 'Cluster' && owner.apiVersion.startsWith('postgresql.cnpg.io/'))
    - name: hasNoHolder
      expression: "!has(object.spec.holderIdentity) || object.spec.holderIdentity == ''"
    # By key, to cover fields that Kubernetes adds later. The API server rewrites managedFields at any change.
    - name: keepsTheRest
      expression: |-
        [[dyn(object.spec), dyn(oldObject.spec)], [dyn(object.metadata), dyn(oldObject.metadata)]].all(pair,
          pair.all(side, side.all(key,
            key in ['holderIdentity', 'managedFields'] ||
            (key in pair[0] && key in pair[1] && pair[0][key] == pair[1][key]))))
  validations:
    - expression: variables.isItsOwn || (variables.isAClusters && variables.hasNoHolder && variables.keepsTheRest)
      reason: Forbidden
      message: cnpg-nstance may only write its own Lease, and empty the holder of a CloudNativePG Cluster's Lease
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-fast-failover
spec:
  policyName: cnpg-nstance-fast-failover
  validationActions: [Deny]
---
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
