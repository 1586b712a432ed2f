# Generated from manifests/crds/postgreshistories.yaml by 'make copies'.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: postgreshistories.cnpg.nstance.dev
  # Neither Argo CD nor Flux may delete it with the install, so that a new one finds the history.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: cnpg.nstance.dev
  scope: Namespaced
  names:
    kind: PostgresHistory
    listKind: PostgresHistoryList
    plural: postgreshistories
    singular: postgreshistory
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: >-
            The latest moves and losses of the CloudNativePG Cluster of the same name, which
            `cnpg-nstance history` prints. Deleting it harms no database.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            entries:
              description: Oldest first.
              type: array
              maxItems: 100
              items:
                type: object
                required: [instance, cause, started]
                properties:
                  instance: {type: string}
                  cause: {type: string}
                  started: {type: string, format: date-time}
                  ended: {type: string, format: date-time, nullable: true}
                  from: {type: string, description: "The old VM's id, or a Node that the plugin did not create."}
                  to: {type: string, description: "The new VM's id."}
                  secondsWithoutPrimary: {type: number}
                  outcome: {type: string}
            progress:
              description: What a new leader needs to finish the entries that have not ended.
              type: object
              properties:
                primary: {type: string}
                downSince: {type: number, description: Seconds since 1970.}
                failed: {type: array, items: {type: string}}
