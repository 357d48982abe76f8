{{- with include "lorabay.generatedKeys" . | fromJsonArray }}
{{- $stored := lookup "v1" "Secret" $.Release.Namespace (print $.Release.Name "-generated-keys") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "lorabay.metadata" (list $ "generated-keys") | nindent 2 }}
# An upgrade keeps the keys that clients already have.
data:
  {{- range . }}
  {{ . }}: {{ dig "data" . "" $stored | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
