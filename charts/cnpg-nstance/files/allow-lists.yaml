# Generated from manifests/policy/allow-lists.yaml by 'make copies'.
# Refuses a parameter that the plugin's config does not allow in the Cluster's namespace. CEL cannot read the config,
# so the plugin publishes these rules as a ParameterRules object. Without that object, this policy refuses nothing.
# It begins as parameters.yaml does, since policies cannot share variables.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cnpg-nstance-allow-lists
spec:
  paramKind:
    apiVersion: cnpg.nstance.dev/v1alpha1
    kind: ParameterRules
  # A stanza that cannot be judged goes through. The plugin checks it again anyway.
  failurePolicy: Ignore
  matchConstraints:
    # No subresource, so no write of a failover comes here.
    resourceRules:
      - apiGroups: [postgresql.cnpg.io]
        apiVersions: [v1]
        resources: [clusters]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: has-our-stanza-enabled
      expression: |-
        object.spec.?plugins.orValue([]).filter(plugin, plugin.name == 'cnpg.nstance.dev')
          .map(plugin, plugin.?enabled.orValue(true))[?0].orValue(false) == true
    # A backup cannot be corrected before it is restored, so a Cluster that Velero creates goes through.
    - name: is-new-or-changes-its-plugins
      expression: |-
        oldObject == null ? !('velero.io/restore-name' in object.metadata.?labels.orValue({}))
          : oldObject.spec.?plugins.orValue([]) != object.spec.plugins
  variables:
    - name: oldStanzas
      expression: |-
        oldObject == null ? [] : oldObject.spec.?plugins.orValue([]).filter(plugin, plugin.name == 'cnpg.nstance.dev')
    - name: wasEnabled
      expression: size(variables.oldStanzas) > 0 && variables.oldStanzas[0].?enabled.orValue(true)
    - name: before
      expression: "variables.wasEnabled ? variables.oldStanzas[0].?parameters.orValue({}) : {}"
    - name: after
      expression: object.spec.plugins.filter(plugin, plugin.name == 'cnpg.nstance.dev')[0].?parameters.orValue({})
    # Pieces of regular expressions. White space is what Python takes for it.
    - name: space
      expression: r'\s\v\x1c-\x1f\x85\pZ'
    - name: trimmed
      expression: "'(?s)[^' + variables.space + '](.*[^' + variables.space + '])?'"
    - name: listEntry
      expression: "'[^,' + variables.space + ']([^,]*[^,' + variables.space + '])?'"
    - name: unsafe
      expression: "'[^A-Za-z0-9._:/=,@+-]'"
    - name: variableKey
      expression: "'^vars[.][A-Za-z_][A-Za-z0-9_]{0,127}$'"
    # Only these are judged, so an earlier mistake blocks no other edit.
    - name: changed
      expression: |-
        variables.after.filter(key, !(key in variables.before) || variables.before[key] != variables.after[key])
          .map(key, {'key': string(key), 'raw': string(variables.after[key]),
                     'value': string(variables.after[key]).find(variables.trimmed)})
    - name: types
      expression: string(variables.after[?'fallbackTypes'].orValue('')).findAll(variables.listEntry)
    # Each distinct type adds 1 to the sum, since Kubernetes 1.30 has no distinct().
    - name: hasTooManyTypes
      expression: |-
        size(variables.types) > 8 &&
        variables.types.map(one, 1.0 / double(size(variables.types.filter(other, other == one)))).sum() > 8.5

    - name: team
      expression: params.spec.teams.filter(team, request.namespace.matches(team.namespaces))[0]
    # A user sees only one policy's refusal, so a malformed value is left to the other policy, which says why.
    - name: wellFormed
      expression: |-
        variables.changed.filter(each, size(each.raw) <= 1024 && (
          each.key.startsWith('vars.') ? each.key.matches(variables.variableKey) &&
            each.key != 'vars.CNPG_NSTANCE_TAINT' && !each.raw.matches(variables.unsafe) :
          each.key == 'fallbackTypes' ?
            !variables.hasTooManyTypes && !variables.types.join('').matches(variables.unsafe) :
          each.key == 'shards' || each.key in ['template', 'instanceType', 'subnetPool'] &&
            !each.value.matches(variables.unsafe)))
    # What each of them newly names. An entry that a list already had is not judged, so the list can still be edited.
    - name: asked
      expression: |-
        variables.wellFormed.filter(each, !each.key.startsWith('vars.')).map(each, {'key': [each.key], 'values':
          each.key in ['shards', 'fallbackTypes'] ?
            [string(variables.before[?each.key].orValue('')).findAll(variables.listEntry)]
              .map(had, each.raw.findAll(variables.listEntry).filter(entry, !(entry in had)))[0] :
            [each.value].filter(value, value != '')})
    - name: unknownShards
      expression: |-
        variables.asked.filter(each, each.key[0] == 'shards')
          .map(each, each.values.filter(shard, !(shard in params.spec.shards)))[?0].orValue([])

    - name: noTemplate
      expression: |-
        !variables.team.hasDefaultTemplate &&
        !string(variables.after[?'template'].orValue('')).matches(variables.trimmed) &&
        (!variables.wasEnabled || string(variables.before[?'template'].orValue('')).matches(variables.trimmed)) ?
          ['No Nstance template: set the parameter "template", or defaults.template in the plugin\'s config.'] : []
    - name: unknownShard
      expression: |-
        size(variables.unknownShards) == 0 ? [] :
          ['Parameter "shards" names the unknown shard ' + strings.quote(variables.unknownShards[0]) +
           '. The shards are ' + params.spec.shards.join(', ') + '.']
    - name: refusedValues
      expression: |-
        variables.asked
          .filter(each, each.key[0] in variables.team.allow &&
            (each.key[0] != 'shards' || size(variables.unknownShards) == 0))
          .map(each, {'key': each.key, 'values':
            each.values.filter(value, !(value in variables.team.allow[each.key[0]].values))})
          .filter(each, size(each.values) > 0)
          .map(each, 'Parameter "' + each.key[0] + '" may not be ' + strings.quote(each.values.min()) +
            '. An administrator can add it to ' + variables.team.allow[each.key[0]].source + '.')
    - name: refusedVariables
      expression: |-
        variables.wellFormed.filter(each, each.key.startsWith('vars.')).map(each, each.key.substring(5))
          .filter(name, !(name in variables.team.allow.vars.values))
          .map(name, 'Parameter "vars.' + name + '" is not allowed. An administrator can add ' + name + ' to ' +
            variables.team.allow.vars.source + '.')
    - name: faults
      expression: |-
        (variables.noTemplate + variables.unknownShard + variables.refusedValues + variables.refusedVariables).join(' ')
  validations:
    - expression: variables.faults == ''
      # The API server drops a message of more than 5 KiB.
      messageExpression: "size(variables.faults) > 4000 ? variables.faults.substring(0, 4000) + '...' : variables.faults"
      message: A parameter of cnpg.nstance.dev is wrong. `cnpg-nstance check` says which.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cnpg-nstance-allow-lists
spec:
  policyName: cnpg-nstance-allow-lists
  paramRef:
    name: cnpg-nstance
    parameterNotFoundAction: Allow
  validationActions: [Deny]
