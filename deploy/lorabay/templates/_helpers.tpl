{{/* These take a list of the root context and a component, such as "server" or "picker". */}}

{{- define "lorabay.selector" -}}
app.kubernetes.io/name: lorabay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "lorabay.metadata" -}}
{{- $release := (first .).Release -}}
name: {{ print $release.Name (ternary "" (print "-" (last .)) (eq (last .) "server")) | quote }}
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

{{/* Takes the root context and a flag's name. It is non-empty if `args` has that flag. */}}
{{- define "lorabay.hasFlag" -}}
{{- $flag := last . }}
{{- range (first .).Values.args }}
{{- if eq (toString . | splitList "=" | first | replace "_" "-") $flag }}true{{ end }}
{{- end }}
{{- end }}

{{/* The variables whose keys the chart generates, as a JSON list: those that no value supplies. */}}
{{- define "lorabay.generatedKeys" -}}
{{- $given := ternary .Values.secret.keys list (ne .Values.secret.name "") }}
{{- range .Values.env }}
{{- $given = append $given .name }}
{{- end }}
{{- $hasApiKey := or (has "LORABAY_API_KEY" $given) (has "VLLM_API_KEY" $given) (include "lorabay.hasFlag" (list . "--api-key")) }}
{{- $hasAdminKey := or (has "LORABAY_ADMIN_KEY" $given) (include "lorabay.hasFlag" (list . "--admin-key")) }}
{{- /* A given API key is also the admin key, unless that is given too. */}}
{{- if or $hasApiKey .Values.allowAnonymous }}[]
{{- else if $hasAdminKey }}["LORABAY_API_KEY"]
{{- else }}["LORABAY_API_KEY", "LORABAY_ADMIN_KEY"]
{{- end }}
{{- end }}

{{/* The name of the registry's claim. It is empty if the chart mounts none. */}}
{{- define "lorabay.registryClaim" -}}
{{- if and .Values.registry.enabled (not .Values.registry.s3) (not (include "lorabay.hasFlag" (list . "--adapter-registry"))) }}
{{- .Values.registry.existingClaim | default .Release.Name }}
{{- end }}
{{- end }}

{{/* That claim's access mode. Kubernetes cannot change it once the claim exists. */}}
{{- define "lorabay.registryAccessMode" -}}
{{- $name := include "lorabay.registryClaim" . }}
{{- $modes := lookup "v1" "PersistentVolumeClaim" .Release.Namespace $name | dig "spec" "accessModes" list }}
{{- $isShared := gt (int .Values.replicas) 1 }}
{{- if .Values.registry.accessMode }}{{ .Values.registry.accessMode }}
{{- else if has "ReadWriteMany" $modes }}ReadWriteMany
{{- else if and $modes $isShared }}
{{- fail (printf "the registry's claim %q is %s, so replicas cannot share it; copy it to a ReadWriteMany claim, and set registry.existingClaim" $name (first $modes)) }}
{{- else if $modes }}{{ first $modes }}
{{- else if or $isShared .Values.registry.existingClaim }}ReadWriteMany
{{- else }}ReadWriteOnce
{{- end }}
{{- end }}

{{/* Refuses values that contradict each other, since one of them would be ignored. */}}
{{- define "lorabay.checkValues" -}}
{{- if .Values.registry.s3 }}
{{- range list "existingClaim" "storageClass" "accessMode" "size" }}
{{- if get $.Values.registry . }}{{ fail (printf "registry.s3 needs no volume, so unset registry.%s" .) }}{{ end }}
{{- end }}
{{- if not .Values.registry.enabled }}{{ fail "registry.s3 needs registry.enabled" }}{{ end }}
{{- if include "lorabay.hasFlag" (list . "--adapter-registry") }}{{ fail "set registry.s3 or --adapter-registry, not both" }}{{ end }}
{{- end }}
{{- if and .Values.tenants.secretName (include "lorabay.hasFlag" (list . "--tenants")) }}
{{- fail "set tenants.secretName or --tenants, not both" }}
{{- end }}
{{- end }}
