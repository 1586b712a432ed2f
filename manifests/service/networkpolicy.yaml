# Egress is left open: the addresses of the API server and the shards differ from site to site.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cnpg-nstance
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: cloudnative-pg
      ports:
        - port: 9090
    # Probes and metrics.
    - ports:
        - port: 8081
        - port: 8082
