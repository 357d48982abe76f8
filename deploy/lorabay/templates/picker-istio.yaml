{{- if and .Values.inferencePool.enabled .Values.inferencePool.istio }}
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata:
  {{- include "lorabay.metadata" (list . "picker") | nindent 2 }}
spec:
  # Istio completes a short name with the rule's namespace and the cluster's own domain.
  host: {{ .Release.Name }}-picker
  trafficPolicy:
    # The picker signs its own certificate at each start, so there is nothing to verify it against.
    tls: {mode: SIMPLE, insecureSkipVerify: true}
{{- end }}
