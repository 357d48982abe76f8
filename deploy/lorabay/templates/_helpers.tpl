{{/* These take a list of the root context and a component: "server" or "picker". */}}

{{- define "lorabay.selector" -}}
app.kubernetes.io/name: lorabay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "lorabay.metadata" -}}
{{- $release := (first .).Release -}}
name: {{ print $release.Name (ternary "" "-picker" (eq (last .) "server")) | quote }}
namespace: {{ $release.Namespace | quote }}
labels:
  {{- include "lorabay.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ $release.Service }}
{{- end }}

{{/* Meets the "restricted" Pod Security Standard. */}}
{{- define "lorabay.restricted" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* The source of a volume: the given claim, or scratch space if it is empty. */}}
{{- define "lorabay.claimOrScratch" -}}
{{ if . }}persistentVolumeClaim: {claimName: {{ quote . }}}{{ else }}emptyDir: {}{{ end }}
{{- end }}
