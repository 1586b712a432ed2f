{{ .Files.Get "files/rbac.yaml" | replace "namespace: cnpg-system" (printf "namespace: %q" .Release.Namespace) }}
