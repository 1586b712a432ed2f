# Refuses one edit that changes a Cluster's VMs and lowers a hot-standby setting. Such an edit looks like one
# switchover, but the primary restarts in place at once, which no plugin can hold.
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
    - name: settings
      expression: "[oldObject, object].map(cluster, cluster.spec.?postgresql.?parameters.orValue({}))"
    - name: defaults
      expression: |-
        {'max_connections': '100', 'max_locks_per_transaction': '64', 'max_prepared_transactions': '0',
         'max_wal_senders': '10', 'max_worker_processes': '32'}
    - name: changesVms
      expression: |-
        variables.stanzas.all(ours, size(ours) > 0) && ['instanceType', 'template'].exists(key,
          variables.stanzas[0][0].?parameters[?key].orValue('').trim() !=
          variables.stanzas[1][0].?parameters[?key].orValue('').trim())
    - name: restartsPrimary
      expression: |-
        object.spec.?primaryUpdateStrategy.orValue('') != 'supervised' && variables.defaults.exists(name,
          int(variables.settings[1][?name].orValue(variables.defaults[name])) <
          int(variables.settings[0][?name].orValue(variables.defaults[name])))
  validations:
    - expression: "!(variables.changesVms && variables.restartsPrimary)"
      message: >-
        This edit changes instanceType or template and also lowers max_connections or another hot-standby
        setting. That restarts the primary in place, with no switchover. Lower the setting in an edit of its
        own, at a time when writes may stop, or set primaryUpdateStrategy: supervised.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-resize
spec:
  policyName: cnpg-nstance-resize
  validationActions: [Deny]
