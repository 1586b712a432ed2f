"""What lets the sandbox's one plugin account run `--cluster-api` too."""

from cnpg_nstance.kube.resources import Json

ROLE = "cnpg-nstance-cluster-api"
# The shipped role names the example's Secret, which each installation changes to its own.
KUBECONFIG_SECRET = "sandbox--default-kubeconfig"
_RBAC = "rbac.authorization.k8s.io"


def extras(namespace: str, api_server_ca: str) -> list[Json]:
    def rbac(kind: str, name: str, **content: object) -> Json:
        return {"apiVersion": f"{_RBAC}/v1", "kind": kind, "metadata": {"name": name}, **content}

    def binding(kind: str, role: str) -> Json:
        return rbac(
            f"{kind}Binding",
            f"sandbox-{role}",
            roleRef={"apiGroup": _RBAC, "kind": kind, "name": role},
            subjects=[{"kind": "ServiceAccount", "name": "cnpg-nstance", "namespace": namespace}],
        )

    secret = {"apiGroups": [""], "resources": ["secrets"], "resourceNames": [KUBECONFIG_SECRET]}
    return [
        binding("ClusterRole", ROLE),
        binding("Role", ROLE),
        rbac("Role", "kubeconfig", rules=[{**secret, "verbs": ["get", "update"]}]),
        binding("Role", "kubeconfig"),
        # A full controller manager publishes this in every namespace.
        {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": "kube-root-ca.crt"},
            "data": {"ca.crt": api_server_ca},
        },
    ]
