apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - postgresmachines.yaml
  - postgreshistories.yaml
  - parameterrules.yaml
