{{- /* A template, since Helm never upgrades crds/. It outlives the release: its records stand for live VMs. */}}
{{- $keep := dict "metadata" (dict "annotations" (dict "helm.sh/resource-policy" "keep")) }}
{{- .Files.Get "files/crd.yaml" | fromYaml | merge $keep | toYaml }}
