# The Cluster API mode, in place of the stock Nstance operator: see docs/cluster-api.md.
# on-demand-gate.yaml is left out, because Kubernetes 1.34 serves its kinds only when asked to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cnpg-system
resources:
  - crds.yaml
  - rbac.yaml
  - deployment.yaml
