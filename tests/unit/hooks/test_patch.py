import json

import jsonpatch
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cnpg_nstance import names
from cnpg_nstance.cnpg.placement import Placement
from cnpg_nstance.cnpg.sizing import Share
from cnpg_nstance.kube.resources import JOBS, PODS
from tests.harness.hooks import UID, cluster, job, pod, pod_spec
from tests.harness.paths import ROOT
from tests.harness.wait import wait_for

SAMPLES = ROOT.parent / "shared" / "samples"
VOLUME = {"name": "plugins", "emptyDir": {}}
MOUNT = {"name": "plugins", "mountPath": "/plugins"}
SELECTOR = {names.NODE_CLUSTER_LABEL: UID, names.NODE_INSTANCE_LABEL: "ledger-1"}
TOLERATION = {"key": names.TAINT, "operator": "Exists", "effect": "NoSchedule"}
GATE = {"name": names.GATE}
SCHEDULING = {"nodeSelector", "tolerations", "schedulingGates"}


def patched(operator, target, of=None):
    return jsonpatch.apply_patch(target, operator.patch(of or cluster(), target) or [])


@pytest.mark.parametrize("target", [pod(), job("initdb"), job("major-upgrade")])
def test_create_mounts_pins_tolerates_and_gates(operator, controller, target):
    spec = pod_spec(patched(operator, target))
    assert spec["volumes"][1:] == [VOLUME]
    assert [each.get("volumeMounts", [])[1:] for each in spec["containers"]] == [[], [MOUNT]]
    assert (spec["nodeSelector"], spec["tolerations"], spec["schedulingGates"]) == (
        SELECTOR,
        [TOLERATION],
        [GATE],
    )
    assert controller.asked == [("bank", "ledger", UID, "ledger-1")]
    assert controller.woken == [("bank", "ledger")]


@pytest.mark.parametrize(
    ("placement", "window", "added"),
    [
        (Placement.READY, None, SCHEDULING - {"schedulingGates"}),
        (Placement.READY, {"inProgress": True}, SCHEDULING - {"schedulingGates"}),
        (Placement.READY, {"reusePVC": False}, SCHEDULING),
        (Placement.ELSEWHERE, None, set()),
        (Placement.ELSEWHERE, {"reusePVC": False}, set()),
        (lambda: 1 / 0, None, SCHEDULING),
    ],
)
def test_placement_decides_pin_and_gate(operator, controller, placement, window, added):
    controller.answer = placement
    spec = patched(operator, pod(), cluster(nodeMaintenanceWindow=window))["spec"]
    assert SCHEDULING & set(spec) == added
    assert VOLUME in spec["volumes"]


def test_a_pod_of_no_instance_is_not_pinned(operator):
    target = pod()
    del target["metadata"]["labels"]
    spec = patched(operator, target)["spec"]
    assert VOLUME in spec["volumes"]
    assert not SCHEDULING & set(spec)


def test_a_pod_that_names_its_node_is_not_gated(operator):
    assert "schedulingGates" not in patched(operator, pod(nodeName="n1"))["spec"]


@pytest.mark.parametrize("plugins", [None, [{"name": "other"}], [{"name": names.PLUGIN, "enabled": False}]])
def test_no_patch_unless_enabled(operator, plugins):
    assert operator.patch(cluster(plugins=plugins), pod()) is None


@pytest.mark.parametrize("parameters", [{"templat": "x"}, {"shards": 3}, ["nonsense"]])
def test_bad_parameters_still_patch(operator, parameters):
    assert patched(operator, pod(), cluster(parameters))["spec"]["nodeSelector"] == SELECTOR


def test_evaluate_gives_no_patch_and_has_no_effect(operator, controller):
    """CloudNativePG would restart every running pod for one."""
    assert operator.patch(cluster(), pod(), "EVALUATE") is None
    assert controller.woken == []


@pytest.mark.parametrize(
    ("verb", "target"),
    [
        ("PATCH", pod()),
        ("UPDATE", job()),
        ("DELETE", {"kind": "Pod", "metadata": {"name": "ledger-1"}, "spec": {"containers": None}}),
        ("CREATE", {"kind": "Service", "apiVersion": "v1", "spec": {"template": 1}}),
        ("CREATE", job() | {"apiVersion": "batch.example/v1"}),
    ],
)
def test_other_verbs_and_kinds_get_no_patch(operator, verb, target):
    assert operator.patch(cluster(), target, verb) is None


def some(*items, by):
    return st.none() | st.lists(st.sampled_from(items), unique_by=lambda item: item.get(by))


@st.composite
def workloads(draw):
    existing = {
        "volumes": some(VOLUME, {"name": "shm", "emptyDir": {}}, by="name"),
        "tolerations": some(
            TOLERATION,
            TOLERATION | {"effect": "NoExecute"},
            {"operator": "Exists"},
            {"key": "a"},
            by="effect",
        ),
        "schedulingGates": some(GATE, {"name": "quota.example/wait"}, by="name"),
        "nodeSelector": st.none()
        | st.dictionaries(st.sampled_from([*SELECTOR, "disk"]), st.sampled_from([UID, "ledger-1", "ssd"])),
    }
    target = draw(st.sampled_from([pod, job]))()
    spec = pod_spec(target)
    del spec["volumes"]
    spec.update(draw(st.fixed_dictionaries({}, optional=existing)))
    mounts = some(
        MOUNT, MOUNT | {"mountPath": "/other"}, {"name": "shm", "mountPath": "/shm"}, by="mountPath"
    )
    for container in spec["containers"]:
        container.pop("volumeMounts", None)
        container.update(draw(st.fixed_dictionaries({}, optional={"volumeMounts": mounts})))
        for mount in container.get("volumeMounts") or ():
            if all(mount["name"] != volume["name"] for volume in spec.get("volumes") or ()):
                spec["volumes"] = [*(spec.get("volumes") or ()), {"name": mount["name"], "emptyDir": {}}]
    spec["containers"] = draw(st.permutations(spec["containers"]))
    return target


def with_once(items, ours):
    return [*(items or ()), *([] if ours in (items or ()) else [ours])]


@pytest.fixture(scope="module")
def accept(control_plane):
    kube = control_plane.kube
    namespace = kube.new_namespace()
    accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
    kube.request("POST", accounts, {"metadata": {"name": "orders"}})
    wait_for(lambda: len(kube.request("GET", accounts)["items"]) == 2, "the default ServiceAccount")

    def dry_run(target):
        target = target | {"metadata": target["metadata"] | {"namespace": namespace}}
        return kube.create(JOBS if target["kind"] == "Job" else PODS, target, dry_run=True)

    return dry_run


@settings(
    derandomize=True, max_examples=150, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(workloads())
def test_any_pod_keeps_what_it_had_is_accepted_and_is_patched_once(operator, accept, target):
    result = patched(operator, target)
    before, after = pod_spec(target), pod_spec(result)
    for key, ours in (("volumes", VOLUME), ("tolerations", TOLERATION), ("schedulingGates", GATE)):
        assert after[key] == with_once(before.get(key), ours)
    assert after["nodeSelector"] == (before.get("nodeSelector") or {}) | SELECTOR
    assert after["containers"] == [
        each
        if each["name"] == "exporter"
        else each | {"volumeMounts": with_once(each.get("volumeMounts"), MOUNT)}
        for each in before["containers"]
    ]
    assert pod_spec(accept(result))["schedulingGates"] == after["schedulingGates"]
    assert operator.patch(cluster(), result) is None


@pytest.mark.skipif(not SAMPLES.exists(), reason="no samples of CloudNativePG's own objects")
@pytest.mark.parametrize("name", ["pod", "job-initdb", "job-join"])
def test_the_operators_own_objects(operator, accept, name):
    of, target = (json.loads((SAMPLES / f"{each}.json").read_text()) for each in ("cluster", name))
    result = patched(operator, target, of)
    stored = pod_spec(accept(result))
    assert stored["nodeSelector"][names.NODE_CLUSTER_LABEL] == of["metadata"]["uid"]
    assert MOUNT in stored["containers"][0]["volumeMounts"]
    assert operator.patch(of, result) is None
    assert operator.reconcile("Pre", of) == "CONTINUE"


def sized(operator, controller, resources=None, **spec):
    controller.answer, controller.shares["ledger-1"] = Placement.READY, Share(2000, 4096)
    target = pod(**spec)
    target["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "100m", "memory": "96Mi"}}
    target["spec"]["containers"][1] |= {"resources": resources} if resources else {}
    return patched(operator, target, cluster({"sizing": " Auto", "typo": "x"}))


@pytest.mark.parametrize(
    ("own", "requests"),
    [
        (None, {"cpu": "1900m", "memory": "4000Mi"}),
        ({"requests": {"cpu": "1"}}, {"cpu": "1", "memory": "4000Mi"}),
        ({"limits": {"memory": "1Gi"}}, {"cpu": "1900m"}),
    ],
)
def test_a_sized_pod_requests_what_its_sidecars_and_its_user_leave(operator, controller, own, requests):
    spec = sized(operator, controller, own)["spec"]
    assert spec["containers"][1]["resources"] == (own or {}) | {"requests": requests}
    assert ([each.get("resources") for each in spec["initContainers"]], "schedulingGates" in spec) == (
        [own],
        False,
    )


def test_a_sized_pod_is_patched_once_and_a_job_never(operator, controller):
    auto = cluster({"sizing": "auto"})
    assert operator.patch(auto, sized(operator, controller)) is None
    assert operator.patch(auto, job()) == operator.patch(cluster(), job())


def test_a_pod_waits_for_the_size_of_its_vm(operator, controller):
    controller.answer = Placement.READY
    spec = patched(operator, pod(), cluster({"sizing": "auto"}))["spec"]
    assert (spec["schedulingGates"], "resources" in spec["containers"][1]) == ([GATE], False)


def test_a_pod_whose_volumes_a_refusal_would_cost_gets_no_requests(operator, controller):
    controller.shares["ledger-1"] = Share(2000, 4096)
    at_stake = cluster({"sizing": "auto"}, nodeMaintenanceWindow={"reusePVC": False})
    spec = patched(operator, pod(), at_stake)["spec"]
    assert ("resources" in spec["containers"][1], len(spec["initContainers"])) == (False, 1)
