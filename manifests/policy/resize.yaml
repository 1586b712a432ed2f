# Refuses one edit that changes a Cluster's VMs and raises its pods' requests. CloudNativePG would restart
# each pod for the new requests, the primary too, before a VM exists that it fits.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-resize
spec:
  # An edit that cannot be judged goes through.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [postgresql.cnpg.io]
        apiVersions: [v1]
        resources: [clusters]
        operations: [UPDATE]
  variables:
    # Each is a list of two: before the edit, and after it.
    - name: stanzas
      expression: |-
        [oldObject, object].map(cluster, cluster.spec.?plugins.orValue([]).filter(
          plugin, plugin.name == 'cnpg.nstance.dev' && plugin.?enabled.orValue(true)))
    - name: requests
      expression: "[oldObject, object].map(cluster, cluster.spec.?resources.?requests.orValue({}))"
    - name: limits
      expression: "[oldObject, object].map(cluster, cluster.spec.?resources.?limits.orValue({}))"
    - name: changesVms
      expression: |-
        variables.stanzas.all(ours, size(ours) > 0) && ['instanceType', 'template'].exists(key,
          variables.stanzas[0][0].?parameters[?key].orValue('').trim() !=
          variables.stanzas[1][0].?parameters[?key].orValue('').trim())
    # Kubernetes takes a limit for the request where there is none.
    - name: raisesRequests
      expression: |-
        [variables.requests[1], variables.limits[1]].exists(resources, resources.exists(name,
          quantity(string(variables.requests[1][?name].or(variables.limits[1][?name]).orValue(dyn(0)))).isGreaterThan(
          quantity(string(variables.requests[0][?name].or(variables.limits[0][?name]).orValue(dyn(0)))))))
  validations:
    - expression: "!(variables.changesVms && variables.raisesRequests)"
      message: >-
        This edit changes instanceType or template and also raises a request in spec.resources, so CloudNativePG
        would restart each instance, the primary too, before its new VM exists. Split it in two. To grow, change
        the VM first, wait until `cnpg-nstance status` shows every instance on its new VM, then raise the requests.
        To shrink, lower the requests first.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-resize
spec:
  policyName: cnpg-nstance-resize
  validationActions: [Deny]
