# The Service install. It needs the ConfigMap cnpg-nstance-config and two TLS Secrets: see docs/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: cnpg-system
resources:
  - ../crds
  - ../rbac
  - ../fast-failover
  - ../policy
  - deployment.yaml
  - service.yaml
  - availability.yaml
  - networkpolicy.yaml
