# Generated from manifests/cluster-api/crds.yaml by 'make copies'.
# The stock Nstance operator's five kinds. Its objects stay valid under these definitions.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nstanceclusters.infrastructure.cluster.x-k8s.io
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
spec:
  group: infrastructure.cluster.x-k8s.io
  scope: Namespaced
  names:
    kind: NstanceCluster
    listKind: NstanceClusterList
    plural: nstanceclusters
    singular: nstancecluster
    categories: [cluster-api]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Provisioned, type: boolean, jsonPath: .status.initialization.provisioned}
      schema:
        openAPIV3Schema:
          description: The infrastructure of a Cluster API Cluster whose VMs come from Nstance.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                controlPlaneEndpoint:
                  type: object
                  required: [host, port]
                  properties:
                    host: {type: string, minLength: 1}
                    port: {type: integer, format: int32, minimum: 1}
            status:
              type: object
              properties:
                initialization:
                  type: object
                  properties:
                    provisioned: {type: boolean}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nstancemachinepools.infrastructure.cluster.x-k8s.io
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
spec:
  group: infrastructure.cluster.x-k8s.io
  scope: Namespaced
  names:
    kind: NstanceMachinePool
    listKind: NstanceMachinePoolList
    plural: nstancemachinepools
    singular: nstancemachinepool
    categories: [cluster-api]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Group, type: string, jsonPath: .spec.group}
        - {name: Static, type: boolean, jsonPath: .status.isStatic}
        - {name: Ready, type: boolean, jsonPath: .status.ready}
      schema:
        openAPIV3Schema:
          description: An Nstance group, over which a MachinePool's replicas are spread.
          x-kubernetes-validations:
            - rule: >-
                !has(oldSelf.status) || !has(oldSelf.status.isStatic) || !oldSelf.status.isStatic ||
                (self.spec.shards == oldSelf.spec.shards &&
                has(self.spec.template) == has(oldSelf.spec.template) &&
                (!has(self.spec.template) || self.spec.template == oldSelf.spec.template) &&
                has(self.spec.subnetPool) == has(oldSelf.spec.subnetPool) &&
                (!has(self.spec.subnetPool) || self.spec.subnetPool == oldSelf.spec.subnetPool))
              message: the group is static, so its template, subnetPool and shards come from the shards' config
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [group, shards]
              properties:
                group:
                  type: string
                  minLength: 1
                  maxLength: 253
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: group cannot be changed}
                shards:
                  type: array
                  minItems: 1
                  maxItems: 100
                  items: {type: string, maxLength: 63}
                  x-kubernetes-validations:
                    - rule: self.all(a, self.exists_one(b, a == b))
                      message: each shard may be listed once
                template: {type: string, maxLength: 253}
                instanceType: {type: string}
                subnetPool: {type: string, maxLength: 253}
                vars: {type: object, additionalProperties: {type: string}}
                providerIDList:
                  description: Those of the group's Nodes. Set by the controller.
                  type: array
                  x-kubernetes-list-type: atomic
                  items: {type: string}
            status:
              type: object
              properties:
                ready: {type: boolean}
                isStatic: {type: boolean}
                replicas: {type: integer, format: int32}
                observedGeneration: {type: integer, format: int64}
                observedOwnerGeneration: {type: integer, format: int64}
                initialization:
                  type: object
                  properties:
                    provisioned: {type: boolean}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nstanceshardgroups.infrastructure.cluster.x-k8s.io
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
spec:
  group: infrastructure.cluster.x-k8s.io
  scope: Namespaced
  names:
    kind: NstanceShardGroup
    listKind: NstanceShardGroupList
    plural: nstanceshardgroups
    singular: nstanceshardgroup
    categories: [cluster-api]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Group, type: string, jsonPath: .spec.group}
        - {name: Shard, type: string, jsonPath: .spec.shard}
        - {name: Size, type: integer, jsonPath: .spec.size}
        - {name: Static, type: boolean, jsonPath: .status.isStatic}
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
      schema:
        openAPIV3Schema:
          description: One group on one shard.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [group, shard, size]
              properties:
                group:
                  type: string
                  minLength: 1
                  maxLength: 253
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: group cannot be changed}
                shard:
                  type: string
                  minLength: 1
                  maxLength: 253
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: shard cannot be changed}
                size: {type: integer, format: int32, minimum: 0}
                template: {type: string, maxLength: 253}
                instanceType: {type: string}
                subnetPool: {type: string, maxLength: 253}
                vars: {type: object, additionalProperties: {type: string}}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64}
                replicas: {type: integer, format: int32}
                isStatic: {type: boolean}
                lastSyncTime: {type: string, format: date-time}
                providerIDs:
                  description: The cloud's ids of the group's VMs.
                  type: array
                  x-kubernetes-list-type: atomic
                  items: {type: string}
                config:
                  type: object
                  properties:
                    template: {type: string, maxLength: 253}
                    instanceType: {type: string}
                    subnetPool: {type: string, maxLength: 253}
                    vars: {type: object, additionalProperties: {type: string}}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nstancemachines.infrastructure.cluster.x-k8s.io
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
spec:
  group: infrastructure.cluster.x-k8s.io
  scope: Namespaced
  names:
    kind: NstanceMachine
    listKind: NstanceMachineList
    plural: nstancemachines
    singular: nstancemachine
    categories: [cluster-api]
  versions:
    - name: v1beta1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Group, type: string, jsonPath: .spec.group}
        - {name: InstanceID, type: string, jsonPath: .status.instanceID}
        - {name: ProviderID, type: string, jsonPath: .status.providerID}
        - {name: Ready, type: boolean, jsonPath: .status.ready}
      schema:
        openAPIV3Schema:
          description: One on-demand VM.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [group]
              properties:
                group:
                  type: string
                  minLength: 1
                  maxLength: 253
                  x-kubernetes-validations:
                    - {rule: self == oldSelf, message: group cannot be changed}
                instanceType: {type: string}
                vars: {type: object, additionalProperties: {type: string}}
                providerID: {type: string, description: That of the VM's Node. Set by the controller.}
            status:
              type: object
              properties:
                instanceID: {type: string}
                shard: {type: string}
                providerID: {type: string, description: The cloud's id of the VM.}
                ready: {type: boolean}
                nodeName: {type: string}
                claim: {type: string, description: "UID/INSTANCE-ID. Unless it matches this object, the VM is left alone."}
                launched: {type: boolean, description: "The VM has existed, so it is never started again."}
                initialization:
                  type: object
                  properties:
                    provisioned: {type: boolean}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string, maxLength: 316}
                      status: {type: string, enum: ["True", "False", "Unknown"]}
                      reason: {type: string, maxLength: 1024, pattern: "^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"}
                      message: {type: string, maxLength: 32768}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: nstancemachinetemplates.infrastructure.cluster.x-k8s.io
  labels:
    cluster.x-k8s.io/v1beta1: v1beta1
    cluster.x-k8s.io/v1beta2: v1beta1
spec:
  group: infrastructure.cluster.x-k8s.io
  scope: Namespaced
  names:
    kind: NstanceMachineTemplate
    listKind: NstanceMachineTemplateList
    plural: nstancemachinetemplates
    singular: nstancemachinetemplate
    categories: [cluster-api]
  versions:
    - name: v1beta1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Group, type: string, jsonPath: .spec.template.spec.group}
      schema:
        openAPIV3Schema:
          description: The NstanceMachine that each Machine of a MachineSet gets.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [template]
              properties:
                template:
                  type: object
                  required: [spec]
                  properties:
                    metadata:
                      type: object
                      properties:
                        labels: {type: object, additionalProperties: {type: string}}
                        annotations: {type: object, additionalProperties: {type: string}}
                    spec:
                      type: object
                      required: [group]
                      properties:
                        group: {type: string, minLength: 1, maxLength: 253}
                        instanceType: {type: string}
                        vars: {type: object, additionalProperties: {type: string}}
