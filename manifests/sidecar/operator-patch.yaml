# A strategic merge patch for the CloudNativePG operator, for `kubectl patch` or a kustomization's `patches`.
# It changes no field that CloudNativePG's manifest sets, since the operator's next upgrade would be refused.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnpg-controller-manager
spec:
  template:
    spec:
      initContainers:
        # The operator looks for sockets only once, so it must not start before the startup probe passes.
        - name: cnpg-nstance
          image: cnpg-nstance:0.1.0
          restartPolicy: Always
          args:
            - serve
            - --config=/etc/cnpg-nstance/config/config.yaml
            - --plugin-path=/plugins
            - --leader-elect
            - --health-probe-bind-address=:8081
            - --metrics-bind-address=:8082
          env:
            - name: NSTANCE_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: nstance-health, containerPort: 8081}
            - {name: nstance-metrics, containerPort: 8082}
          startupProbe:
            httpGet: {path: /readyz, port: 8081}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: 8081}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            # The operator's user, which must be able to open the socket.
            runAsUser: 10001
            runAsGroup: 10001
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          volumeMounts:
            - {name: cnpg-i-plugins, mountPath: /plugins}
            - {name: cnpg-nstance-config, mountPath: /etc/cnpg-nstance/config, readOnly: true}
            - {name: cnpg-nstance-tmp, mountPath: /tmp}
      containers:
        - name: manager
          volumeMounts:
            - {name: cnpg-i-plugins, mountPath: /plugins}
      volumes:
        - name: cnpg-i-plugins
          emptyDir: {}
        - name: cnpg-nstance-config
          configMap:
            name: cnpg-nstance-config
            # The hooks answer without a config, so the pod must start without one.
            optional: true
        # Holds the sockets of the tunnels to the shards: share it with no other container.
        - name: cnpg-nstance-tmp
          emptyDir: {}
