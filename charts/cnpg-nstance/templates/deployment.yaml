apiVersion: apps/v1
kind: Deployment
metadata:
  name: cnpg-nstance
  namespace: {{ .Release.Namespace | quote }}
  labels:
    app.kubernetes.io/name: cnpg-nstance
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: cnpg-nstance
  template:
    metadata:
      labels: {{ merge (dict "app.kubernetes.io/name" "cnpg-nstance") (.Values.podLabels | default dict) | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" "dnsConfig" }}
      {{- with get $.Values $key }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      serviceAccountName: cnpg-nstance
      priorityClassName: {{ .Values.priorityClassName | default "cnpg-nstance" | quote }}
      terminationGracePeriodSeconds: 330
      {{- with .Values.podSecurityContext }}
      securityContext: {{ toJson . }}
      {{- else }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      topologySpreadConstraints: {{ toJson . }}
      {{- else }}
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: cnpg-nstance
      {{- end }}
      {{- with .Values.affinity }}
      affinity: {{ toJson . }}
      {{- else }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: cnpg-nstance
      {{- end }}
      containers:
        - name: cnpg-nstance
          image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}{{ with .Values.image.digest }}@{{ . }}{{ end }}"
          {{- with .Values.image.pullPolicy }}
          imagePullPolicy: {{ . }}
          {{- end }}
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
            {{- range .Values.extraArgs }}
            - {{ toJson . }}
            {{- end }}
          env:
            - name: NSTANCE_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            {{- range .Values.extraEnv }}
            - {{ toJson . }}
            {{- end }}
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
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson .Values.resources }}
          {{- with .Values.securityContext }}
          securityContext: {{ toJson . }}
          {{- else }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/cnpg-nstance/config, readOnly: true}
            - {name: server, mountPath: /etc/cnpg-nstance/server, readOnly: true}
            - {name: client, mountPath: /etc/cnpg-nstance/client, readOnly: true}
            - {name: tmp, mountPath: /tmp}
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
        - name: client
          secret:
            secretName: cnpg-nstance-client-tls
            items:
              - {key: ca.crt, path: ca.crt}
              - {key: tls.crt, path: tls.crt}
            optional: true
        - name: tmp
          emptyDir: {}
