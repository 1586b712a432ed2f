{{- /* It outlives the release, so that installing again finds each Cluster's history. */}}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- .Files.Get "files/history.yaml" | fromYaml | merge $keep | toYaml }}
