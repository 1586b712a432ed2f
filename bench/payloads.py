"""A Cluster and a pod as large as CloudNativePG's own: about 6 KB and 9 KB."""

import json

from cnpg_nstance import names
from cnpg_nstance.kube.resources import Json
from cnpg_nstance.sandbox.standin import specs
from cnpg_nstance.wire import cnpgi_lifecycle_pb2 as lifecycle


def cluster(namespace: str, name: str, *plugins: Json) -> Json:
    return {
        "apiVersion": "postgresql.cnpg.io/v1",
        "kind": "Cluster",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "instances": 3,
            "imageName": "postgresql:18.1",
            "storage": {"size": "1Gi"},
            "resources": {"requests": {"cpu": "1", "memory": "4Gi"}},
            "postgresql": {"parameters": {f"custom.setting_number_{n}": f"value {n}" for n in range(150)}},
            "plugins": list(plugins) or [{"name": names.PLUGIN}],
        },
    }


def pod(owner: Json, instance: str) -> Json:
    running = {**owner, "status": {"image": owner["spec"]["imageName"]}}
    made = specs.pod(running, instance, operator_version="1.30.0", operator_image="")
    main = made["spec"]["containers"][0]
    main["env"] = [{"name": f"SETTING_{n}", "value": f"/controller/value/{n}"} for n in range(25)]
    for probe in ("livenessProbe", "readinessProbe", "startupProbe"):
        main[probe] = {"httpGet": {"path": "/healthz", "port": 8000, "scheme": "HTTPS"}, "periodSeconds": 10}
    made["spec"]["initContainers"] = [
        {key: value for key, value in main.items() if not key.endswith("Probe")} | {"name": "bootstrap"}
    ]
    made["metadata"].setdefault("annotations", {})[specs.STORED_SPEC] = json.dumps(made["spec"])
    return {"apiVersion": "v1", "kind": "Pod", **made}


def pod_create(owner: Json) -> bytes:
    owner = {**owner, "metadata": {"uid": "0b5f8d1e-6c3a-4f7e-9a21-5d4c3b2a1f00", **owner["metadata"]}}
    compact = json.JSONEncoder(separators=(",", ":")).encode
    return lifecycle.OperatorLifecycleRequest(
        operation_type=lifecycle.OperatorOperationType(type="TYPE_CREATE"),
        cluster_definition=compact(owner).encode(),
        object_definition=compact(pod(owner, f"{owner['metadata']['name']}-1")).encode(),
    ).SerializeToString()
