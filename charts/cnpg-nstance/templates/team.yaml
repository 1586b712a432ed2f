{{ .Files.Get "files/team.yaml" }}
