{{- /* Unlike the other CRD, this one goes with the release: the plugin writes its one object again. */}}
{{ .Files.Get "files/parameterrules.yaml" }}
---
{{ .Files.Get "files/parameters.yaml" }}
---
{{ .Files.Get "files/allow-lists.yaml" }}
