"""Making a kubeconfig for one server and one token."""

import base64

import yaml


def kubeconfig_of(name: str, server: str, ca: str, token: str, **context: str) -> bytes:
    cluster = {"server": server, "certificate-authority-data": base64.b64encode(ca.encode()).decode()}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": name, "cluster": cluster}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name, **context}}],
        "current-context": name,
    }
    return yaml.safe_dump(config).encode()
