{{- if .Values.inferencePool.enabled }}
{{- $server := list . "server" }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "lorabay.metadata" $server | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "lorabay.selector" $server | nindent 6 }}
  targetPorts:
    - number: {{ int .Values.port }}
  endpointPickerRef:
    name: {{ .Release.Name }}-picker
    port:
      number: 9002
    failureMode: {{ .Values.inferencePool.failureMode }}
{{- end }}
