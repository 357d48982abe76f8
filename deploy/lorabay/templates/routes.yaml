{{- if .Values.inferencePool.enabled }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "lorabay.metadata" (list . "routes") | nindent 2 }}
spec:
  {{- with .Values.inferencePool.parentRefs }}
  parentRefs: {{ toJson . }}
  {{- end }}
  {{- with .Values.inferencePool.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    # The picker parses only these bodies, and answers any other with status 400.
    - matches:
        {{- range list "/v1/completions" "/v1/chat/completions" "/v1/responses" "/v1/embeddings" }}
        - path: {type: Exact, value: {{ . }}}
        {{- end }}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote .Release.Name }}}
    # A rule without a backend forwards nothing. The pods show adapters' names here without a key.
    - matches:
        - path: {type: Exact, value: /metrics}
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {kind: Service, name: {{ quote .Release.Name }}, port: {{ int .Values.port }}}
{{- end }}
