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
      {{- $claim := lookup "v1" "PersistentVolumeClaim" .Release.Namespace .Release.Name }}
      storage: {{ .Values.registry.size | default (dig "spec" "resources" "requests" "storage" "100Gi" $claim) | quote }}
{{- end }}
