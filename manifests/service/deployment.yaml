apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnpg-nstance
  labels:
    app.kubernetes.io/name: cnpg-nstance
spec:
  # No Cluster fails over while the plugin is down. Every replica serves hooks; one holds the Lease and acts.
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cnpg-nstance
    spec:
      serviceAccountName: cnpg-nstance
      priorityClassName: cnpg-nstance
      # A shard may take five minutes to create a VM, and that call must not be cut off.
      terminationGracePeriodSeconds: 330
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      # Preferences, so that a replica still starts when only one zone is left.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cnpg-nstance
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: cnpg-nstance
      containers:
        - name: cnpg-nstance
          image: cnpg-nstance:0.1.0
          args:
            - serve
            - --config=/etc/cnpg-nstance/config/config.yaml
            - --server-address=:9090
            - --server-cert=/etc/cnpg-nstance/server/tls.crt
            - --server-key=/etc/cnpg-nstance/server/tls.key
            - --client-cert=/etc/cnpg-nstance/client/ca.crt
            - --fallback-client-cert=/etc/cnpg-nstance/client/tls.crt
            - --leader-elect
            - --health-probe-bind-address=:8081
            - --metrics-bind-address=:8082
          env:
            - name: NSTANCE_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: hooks, containerPort: 9090}
            - {name: health, containerPort: 8081}
            - {name: metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Keep answering until the Service has stopped sending new connections here.
            preStop:
              sleep: {seconds: 5}
          # No limits: a throttled or killed plugin holds up every failover.
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: config, mountPath: /etc/cnpg-nstance/config, readOnly: true}
            - {name: server, mountPath: /etc/cnpg-nstance/server, readOnly: true}
            - {name: client, mountPath: /etc/cnpg-nstance/client, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      # All optional: the plugin answers without a config or the client's CA, and waits for a certificate.
      volumes:
        - name: config
          configMap:
            name: cnpg-nstance-config
            optional: true
        - name: server
          secret:
            secretName: cnpg-nstance-server-tls
            defaultMode: 0440
            optional: true
        # The operator's private key is in this Secret too, and stays out of the pod.
        - name: client
          secret:
            secretName: cnpg-nstance-client-tls
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
            optional: true
        # Holds the sockets of the tunnels to the shards: share it with no other container.
        - name: tmp
          emptyDir: {}
