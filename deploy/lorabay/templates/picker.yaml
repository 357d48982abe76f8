{{- if .Values.inferencePool.enabled }}
{{- $picker := list . "picker" }}
{{- $settings := .Values.inferencePool.picker }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lorabay.metadata" $picker | nindent 2 }}
spec:
  # It remembers where it sent each prefix, and replicas would not share that.
  replicas: 1
  selector:
    matchLabels:
      {{- include "lorabay.selector" $picker | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lorabay.selector" $picker | nindent 8 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-picker
      # Responses pass through it too.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds }}
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: picker
          image: {{ quote $settings.image }}
          # The gauges need no flags: lorabay's have the names that it reads by default.
          args:
            - --pool-name={{ .Release.Name }}
            - --pool-namespace={{ .Release.Namespace }}
            - --zap-encoder=json
            - --tracing=false
            - --enable-pprof=false
            # Checking who scrapes the picker would take a ClusterRole.
            - --metrics-endpoint-auth=false
            - --config-text
            - |
              apiVersion: inference.networking.x-k8s.io/v1alpha1
              kind: EndpointPickerConfig
              plugins:
                {{- range $scorer, $_ := $settings.scorers }}
                - type: {{ $scorer }}
                {{- end }}
              schedulingProfiles:
                - name: default
                  plugins:
                    {{- range $scorer, $weight := $settings.scorers }}
                    - {pluginRef: {{ $scorer }}, weight: {{ $weight }}}
                    {{- end }}
          ports:
            - {name: grpc, containerPort: 9002}
            - {name: metrics, containerPort: 9090}
          readinessProbe:
            grpc: {port: 9003, service: inference-extension}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 9003, service: inference-extension}
            failureThreshold: 6
          resources: {{ toJson $settings.resources }}
          securityContext:
            {{- include "lorabay.restricted" . | nindent 12 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lorabay.metadata" $picker | nindent 2 }}
spec:
  selector:
    {{- include "lorabay.selector" $picker | nindent 4 }}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc}
{{- end }}
