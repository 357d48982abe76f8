{{- if and (include "lorabay.registryClaim" .) (not .Values.registry.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "lorabay.metadata" (list . "server") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [{{ include "lorabay.registryAccessMode" . }}]
  {{- with .Values.registry.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ quote .Values.registry.size }}
{{- end }}
