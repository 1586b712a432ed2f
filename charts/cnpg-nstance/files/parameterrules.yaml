# Generated from manifests/crds/parameterrules.yaml by 'make copies'.
# A kind of its own, because an API server stops watching ConfigMaps for its policies once the last binding that
# reads one is deleted. After a reinstall it would judge by old rules until it restarts.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: parameterrules.cnpg.nstance.dev
spec:
  group: cnpg.nstance.dev
  scope: Cluster
  names:
    kind: ParameterRules
    listKind: ParameterRulesList
    plural: parameterrules
    singular: parameterrules
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            What the plugin's config lets a Cluster ask for, in a form that an admission policy can read. The
            plugin writes the one named cnpg-nstance, and undoes edits of it. Change the config instead.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [shards, teams]
              properties:
                shards: {type: array, items: {type: string}}
                teams:
                  description: The first that matches a Cluster's namespace applies.
                  type: array
                  items:
                    type: object
                    required: [namespaces, hasDefaultTemplate, allow]
                    properties:
                      namespaces: {type: string, description: A regular expression.}
                      hasDefaultTemplate: {type: boolean}
                      allow:
                        description: By parameter, and `vars` for the variables' names. Others take any value.
                        type: object
                        additionalProperties:
                          type: object
                          required: [values, source]
                          properties:
                            values: {type: array, items: {type: string}}
                            source: {type: string, description: "Where the config says so, for a refusal to name."}
