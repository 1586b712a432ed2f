# Generated from certs/certificates.yaml by 'make copies'.
# Root, intermediate, two leaves. The operator sees a renewed Secret at once and the plugin only when the
# kubelet delivers it, so self-signed leaves would stop failovers for that long at each renewal. Here both
# ends trust a CA: the plugin ca.crt, and the operator the intermediate, which is part of the server's tls.crt.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: cnpg-nstance-self-signed
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: cnpg-nstance-root
spec:
  isCA: true
  commonName: cnpg-nstance-root
  secretName: cnpg-nstance-root
  duration: 87600h
  # A CA keeps its key, so that certificates from before and after its renewal verify alike.
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: cnpg-nstance-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: cnpg-nstance-root
spec:
  ca: {secretName: cnpg-nstance-root}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: cnpg-nstance-intermediate
spec:
  isCA: true
  commonName: cnpg-nstance-intermediate
  secretName: cnpg-nstance-intermediate
  duration: 17520h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Never}
  issuerRef: {name: cnpg-nstance-root}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: cnpg-nstance-intermediate
spec:
  ca: {secretName: cnpg-nstance-intermediate}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: cnpg-nstance-server
spec:
  commonName: cnpg-nstance
  # The operator checks the Service's bare name, in whichever namespace it is.
  dnsNames: [cnpg-nstance]
  secretName: cnpg-nstance-server-tls
  usages: [digital signature, server auth]
  duration: 2160h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {name: cnpg-nstance-intermediate}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: cnpg-nstance-client
spec:
  commonName: cnpg-nstance-client
  secretName: cnpg-nstance-client-tls
  usages: [digital signature, client auth]
  duration: 2160h
  privateKey: {algorithm: ECDSA, size: 256, rotationPolicy: Always}
  issuerRef: {name: cnpg-nstance-intermediate}
