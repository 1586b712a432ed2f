# CloudNativePG finds the plugin by this label and these annotations, in the operator's own namespace only.
apiVersion: v1
kind: Service
metadata:
  name: cnpg-nstance
  labels:
    app.kubernetes.io/name: cnpg-nstance
    cnpg.io/pluginName: cnpg.nstance.dev
  annotations:
    cnpg.io/pluginClientSecret: cnpg-nstance-client-tls
    cnpg.io/pluginServerSecret: cnpg-nstance-server-tls
    cnpg.io/pluginPort: "9090"
spec:
  selector:
    app.kubernetes.io/name: cnpg-nstance
  ports:
    - {name: hooks, port: 9090, targetPort: hooks}
    - {name: metrics, port: 8082, targetPort: metrics}
