{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: cnpg-nstance
value: 1000000000
description: No CloudNativePG Cluster that uses cnpg-nstance fails over while the plugin is down.
---
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cnpg-nstance
  namespace: {{ .Release.Namespace | quote }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
