apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: postgresmachines.cnpg.nstance.dev
  # Its records stand for running VMs, so neither Argo CD nor Flux may delete it with the install.
  annotations:
    argocd.argoproj.io/sync-options: Prune=false,Delete=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  group: cnpg.nstance.dev
  scope: Namespaced
  names:
    kind: PostgresMachine
    listKind: PostgresMachineList
    plural: postgresmachines
    singular: postgresmachine
    shortNames: [pgm]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Instance, type: string, jsonPath: .spec.instance}
        - {name: Shard, type: string, jsonPath: .spec.shard}
        - {name: Type, type: string, jsonPath: .spec.settings.instanceType}
        - {name: Node, type: string, jsonPath: .status.nodeName}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Waiting")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: VM, type: string, jsonPath: .spec.instanceID, priority: 1}
      schema:
        openAPIV3Schema:
          description: >-
            One Nstance VM of a CloudNativePG Cluster. The plugin stores it before the VM is made and
            removes it after the VM is gone. Deleting it moves the instance to a fresh VM. The plugin
            keeps its timers, and where a move rolls back to, in the annotation cnpg.nstance.dev/notes.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [shard, instanceID]
              properties:
                shard:
                  type: string
                  maxLength: 63
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: a VM cannot change its shard}
                instanceID:
                  description: The id that the plugin minted for the VM.
                  type: string
                  maxLength: 63
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: changing the id would leak the VM}
                instance:
                  description: The PostgreSQL instance that the VM serves. Empty for a spare.
                  type: string
                group:
                  description: The Nstance group that holds the VM.
                  type: string
                mode:
                  description: An on-demand instance (the default), or a size-1 group of its own.
                  type: string
                  enum: [instances, groups]
                settings:
                  description: What the VM was made from.
                  type: object
                  properties:
                    template: {type: string}
                    instanceType: {type: string}
                    subnetPool: {type: string}
                    revision: {type: string}
                    vars: {type: object, additionalProperties: {type: string}}
                requested:
                  description: The settings that came from the Cluster and not from the defaults.
                  type: object
                  properties:
                    template: {type: string}
                    instanceType: {type: string}
                    subnetPool: {type: string}
                    revision: {type: string}
                    vars: {type: object, additionalProperties: {type: string}}
                attempt:
                  description: How many VMs failed on this shard right before this one.
                  type: integer
                  minimum: 0
                providerID:
                  description: The cloud's id of the VM.
                  type: string
                nodeName:
                  description: The VM's Node, once it has been Ready.
                  type: string
                nodeAliases:
                  description: Other names by which a local volume may refer to the Node, from its labels.
                  type: array
                  items: {type: string}
                seal:
                  description: >-
                    Ties the ids to this name, namespace and Kubernetes cluster. A record whose seal
                    does not match is Foreign, and nothing is done to the VM that it names.
                  type: string
                notice:
                  description: >-
                    The VM will be deleted at the deadline, which is by the plugin's clock. Without an
                    instanceID it is only someone else's cordon, taken for a notice.
                  type: object
                  required: [received, deadline]
                  properties:
                    received: {type: string, format: date-time}
                    deadline: {type: string, format: date-time}
                    reason: {type: string}
                    instanceID: {type: string}
                replace:
                  description: >-
                    The instance is to move to a fresh VM: a person asked for or approved that, or a
                    notice lapsed after the shard had started a replacement.
                  type: boolean
                assumeLost:
                  description: A person vouches that the VM is off, though the shard cannot confirm it.
                  type: boolean
                failure:
                  description: >-
                    Why the VM was given up: it never became a Node, or its instance did not become Ready
                    on it. The record then holds the backoff, or keeps the rollout stopped. Delete it to
                    try again.
                  type: object
                  required: [at, reason]
                  properties:
                    at: {type: string, format: date-time}
                    reason: {type: string}
                    message: {type: string}
                gone:
                  description: The shard has confirmed that the VM does not exist.
                  type: boolean
            status:
              type: object
              properties:
                phase: {type: string}
                nodeName: {type: string}
                conditions:
                  description: Ready; Waiting, with the reason for any wait; and Outdated, with what differs.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
