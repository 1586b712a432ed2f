apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: orders
spec:
  instances: 3
  storage:
    size: 20Gi
  plugins:
    - name: cnpg.nstance.dev
      parameters:
        template: postgres
        instanceType: r7g.large
