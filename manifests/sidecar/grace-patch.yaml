# Only for the `patches` of the kustomization that installs the operator: see docs/install.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnpg-controller-manager
spec:
  template:
    spec:
      # A shard may take five minutes to create a VM, and that call must not be cut off.
      terminationGracePeriodSeconds: 330
