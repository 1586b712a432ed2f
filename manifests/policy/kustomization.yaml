# Refuses a bad stanza at apply. Part of every install: see docs/configure.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - parameters.yaml
  - allow-lists.yaml
