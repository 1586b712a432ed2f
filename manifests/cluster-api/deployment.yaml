apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnpg-nstance-cluster-api
  labels:
    app.kubernetes.io/name: cnpg-nstance-cluster-api
spec:
  # One holds the Lease and acts. The other takes over if that one's Node is drained or lost.
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance-cluster-api
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cnpg-nstance-cluster-api
    spec:
      serviceAccountName: cnpg-nstance-cluster-api
      # A shard may take five minutes to create a VM, and that call must not be cut off.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: cnpg-nstance-cluster-api
      containers:
        - name: cnpg-nstance
          image: cnpg-nstance:0.1.0
          args:
            - serve
            - --config=/etc/cnpg-nstance/config/config.yaml
            - --cluster-api
            - --health-probe-bind-address=:8081
            - --metrics-bind-address=:8082
          env:
            - name: NSTANCE_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 192Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/cnpg-nstance/config, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap:
            name: cnpg-nstance-cluster-api-config
        # Holds the sockets of the tunnels to the shards: share it with no other container.
        - name: tmp
          emptyDir: {}
