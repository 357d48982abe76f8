{{- include "lorabay.checkValues" . }}
{{- $server := list . "server" }}
{{- $gpus := int .Values.gpu.count }}
{{- $generatedKeys := include "lorabay.generatedKeys" . | fromJsonArray }}
{{- $registryClaim := include "lorabay.registryClaim" . }}
{{- $strategy := .Values.strategy }}
{{- if and $registryClaim (not $strategy) (ne (include "lorabay.registryAccessMode" .) "ReadWriteMany") }}
{{- /* A new pod on another node could not attach the registry while the old pod has it. */}}
{{- $strategy = dict "rollingUpdate" (dict "maxSurge" 0 "maxUnavailable" 1) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "lorabay.metadata" $server | nindent 2 }}
spec:
  replicas: {{ int .Values.replicas }}
  strategy: {{ toJson $strategy }}
  selector:
    matchLabels:
      {{- include "lorabay.selector" $server | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "lorabay.selector" $server | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      # Flags read the environment, where a Service named "master" would set MASTER_PORT.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The last part is for stopping the shards.
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.timeoutSeconds 15 }}
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      {{- range list "serviceAccountName" "runtimeClassName" "imagePullSecrets" "nodeSelector" "tolerations" "affinity" }}
      {{- if get $.Values . }}
      {{ . }}: {{ toJson (get $.Values .) }}
      {{- end }}
      {{- end }}
      containers:
        - name: server
          image: {{ required "set image to your build of the Dockerfile" .Values.image | quote }}
          command: [lorabay, serve]
          args:
            - {{ print "--model-id=" (required "set model to the base model" .Values.model) | quote }}
            - {{ print "--hostname=" .Values.hostname | quote }}
            - --port={{ int .Values.port }}
            - --json-output
            - --shutdown-timeout-s={{ int .Values.shutdown.timeoutSeconds }}
            - --adapter-dir=/adapters
            {{- if $registryClaim }}
            - --adapter-registry=/registry
            {{- else if .Values.registry.s3 }}
            - {{ print "--adapter-registry=" .Values.registry.s3 | quote }}
            {{- end }}
            {{- if .Values.tenants.secretName }}
            - --tenants=/tenants/tenants.json
            {{- end }}
            {{- if and .Values.inferencePool.enabled (not (include "lorabay.hasFlag" (list . "--public-metrics"))) }}
            # The picker scrapes without a key, and routes by the adapters' names.
            - --public-metrics
            {{- end }}
            {{- if $gpus }}
            - --device=cuda
            - --num-shard={{ $gpus }}
            {{- else }}
            - --device=cpu
            {{- end }}
            {{- range .Values.args }}
            - {{ quote . }}
            {{- end }}
          {{- if or $generatedKeys .Values.secret.name .Values.env (not .Values.registry.enabled) }}
          env:
            {{- if not .Values.registry.enabled }}
            # The default registry cannot be written here, so the server refuses the uploads that
            # would vanish with the pod.
            - {name: XDG_DATA_HOME, value: /registry-is-disabled}
            {{- end }}
            {{- range $generatedKeys }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef:
                  name: {{ $.Release.Name }}-generated-keys
                  key: {{ . }}
            {{- end }}
            {{- range ternary .Values.secret.keys list (ne .Values.secret.name "") }}
            - name: {{ quote . }}
              valueFrom:
                secretKeyRef:
                  name: {{ quote $.Values.secret.name }}
                  key: {{ quote . }}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          {{- end }}
          ports:
            - name: http
              containerPort: {{ int .Values.port }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: {{ div (add .Values.startupTimeoutSeconds 4) 5 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # Not /health, which fails while the server restarts its shards and keeps their requests.
          # A server that gives up exits by itself.
          livenessProbe:
            httpGet: {path: /live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.shutdown.delaySeconds | quote }}]
          {{- $device := ternary (dict "limits" (dict .Values.gpu.resource $gpus)) dict (gt $gpus 0) }}
          resources: {{ toJson (merge $device (.Values.resources | default dict)) }}
          securityContext:
            {{- include "lorabay.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: cache, mountPath: /data}
            - {name: adapters, mountPath: /adapters, readOnly: true}
            {{- if $registryClaim }}
            - {name: registry, mountPath: /registry}
            {{- end }}
            {{- if .Values.tenants.secretName }}
            # The whole volume, since a subPath would never be updated.
            - {name: tenants, mountPath: /tenants, readOnly: true}
            {{- end }}
            {{- if $gpus }}
            - {name: shm, mountPath: /dev/shm}
            {{- end }}
            {{- range .Values.volumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: cache
          {{ include "lorabay.claimOrScratch" .Values.cacheClaim }}
        - name: adapters
          {{ include "lorabay.claimOrScratch" .Values.adapterClaim }}
        {{- if $registryClaim }}
        - name: registry
          {{ include "lorabay.claimOrScratch" $registryClaim }}
        {{- end }}
        {{- if .Values.tenants.secretName }}
        - name: tenants
          secret:
            secretName: {{ quote .Values.tenants.secretName }}
            items: [{key: {{ quote .Values.tenants.key }}, path: tenants.json}]
        {{- end }}
        {{- if $gpus }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote .Values.gpu.sharedMemory }}}
        {{- end }}
        {{- range .Values.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "lorabay.metadata" $server | nindent 2 }}
spec:
  type: {{ .Values.serviceType }}
  selector:
    {{- include "lorabay.selector" $server | nindent 4 }}
  ports:
    - name: http
      port: {{ int .Values.port }}
      targetPort: http
