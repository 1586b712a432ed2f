# The sidecar install's CRDs, roles and policies. The container itself is in operator-patch.yaml: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cnpg-system
resources:
  - ../crds
  - ../rbac
  - ../fast-failover
  - ../policy
patches:
  # A sidecar runs as the operator's ServiceAccount. Ours takes that name, so that the bindings follow it
  # into any namespace, and is left out of the output, since the account belongs to the operator's install.
  - target:
      kind: ServiceAccount
      name: cnpg-nstance
    patch: |
      - op: replace
        path: /metadata/name
        value: cnpg-manager
      - op: add
        path: /metadata/annotations/config.kubernetes.io~1local-config
        value: "true"
