"""The sweep is worth only as much as its API server is like the real one: ask both the same."""

import asyncio
import time
from contextlib import aclosing

from cnpg_nstance.kube.api import KubeApi
from cnpg_nstance.kube.errors import KubeError
from cnpg_nstance.kube.eviction import evict
from cnpg_nstance.kube.resources import (
    DISRUPTION_BUDGETS,
    NAMESPACES,
    PODS,
    POSTGRES_MACHINES,
    SERVICE_ACCOUNTS,
    VOLUME_ATTACHMENTS,
)
from cnpg_nstance.kube.transport import connect
from tests.harness.virtual.apiserver import ApiServer
from tests.harness.virtual.store import Store


async def answer(call, describe=lambda result: result):
    try:
        return describe(await call)
    except KubeError as error:
        return type(error).__name__


def summary(obj):
    if obj is None:
        return None
    metadata = obj["metadata"]
    kept = ("labels", "finalizers", "generation", "deletionGracePeriodSeconds")
    return {key: metadata.get(key) for key in kept}, obj["spec"], obj.get("status")


async def life_of_a_record(api, namespace):
    kind, key = POSTGRES_MACHINES, (namespace, "one")
    body = {
        "metadata": {"namespace": namespace, "name": "one", "finalizers": ["test.example/hold"]},
        "spec": {"shard": "a", "instanceID": "b", "settings": {"template": "t"}},
        "status": {"phase": "Dropped"},
    }
    made = await api.create(kind, body)
    first, uid = made["metadata"]["resourceVersion"], made["metadata"]["uid"]

    def patch(changes, **options):
        return lambda: api.patch(kind, *key, changes, **options)

    calls = [
        lambda: api.create(kind, body),
        patch({"spec": {"shard": "a"}}, version=first),
        patch({"metadata": {"labels": {"seen": "yes"}}, "status": {"phase": "Dropped"}}, version=first),
        patch({"spec": {"instance": "late"}}, version=first),
        patch({"spec": {"instance": "dropped"}, "status": {"phase": "Ready"}}, subresource="status"),
        patch({"spec": {"settings": {"template": None, "revision": "2"}}}),
        patch({"metadata": {"labels": {"seen": None}}}),
        patch({"metadata": {"labels": {"seen": "again"}}}),
        lambda: api.delete(kind, *key, version=first),
        lambda: api.delete(kind, *key, uid="another"),
        lambda: api.delete(kind, *key, uid=uid),
        lambda: api.get(kind, *key),
        patch({"metadata": {"finalizers": ["test.example/hold", "test.example/more"]}}),
    ]
    answers = [summary(made)] + [await answer(call(), summary) for call in calls]
    await patch({"metadata": {"finalizers": []}})()
    answers += [await api.get(kind, *key), await answer(patch({"spec": {"instance": "gone"}})())]
    async with aclosing(api.watch(kind, namespace, first, labels="seen")) as events:
        answers += [(await anext(events))[0] for _ in range(7)]
    return answers


async def evictions(api, namespace):
    await answer(api.create(SERVICE_ACCOUNTS, {"metadata": {"namespace": namespace, "name": "default"}}))
    uids = {}
    for name in ("a", "b", "unscheduled"):
        spec = {"containers": [{"name": "c", "image": "i"}], "nodeName": None if len(name) > 1 else "nowhere"}
        metadata = {
            "namespace": namespace,
            "name": name,
            "labels": {"app": name[:1] if len(name) > 1 else "db"},
        }
        uids[name] = (await api.create(PODS, {"metadata": metadata, "spec": spec}))["metadata"]["uid"]
    for name in "ab":
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        await api.patch(PODS, namespace, name, {"status": status}, subresource="status")
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"app": "db"}}}
    await api.create(DISRUPTION_BUDGETS, {"metadata": {"namespace": namespace, "name": "db"}, "spec": budget})

    async def left():
        pods = await api.list(PODS, namespace)
        return {pod["metadata"]["name"]: pod["metadata"].get("deletionGracePeriodSeconds") for pod in pods}

    answers = [await answer(evict(api, namespace, "unscheduled", uid="another"))]
    async with asyncio.timeout(90):
        while not await evict(api, namespace, "a", uid=uids["a"]):  # until the budget has counted its pods
            await asyncio.sleep(0.1)
    answers += [await evict(api, namespace, name, uid=uids[name]) for name in uids]
    answers.append(await left())
    for name in "ab":
        await api.delete(PODS, namespace, name, grace=0)
    return [*answers, await left()]


async def selections(api, namespace):
    async def names(resource, **selectors):
        listed = api.list(resource, namespace, **selectors)
        return await answer(listed, lambda found: [each["metadata"]["name"] for each in found])

    for name in "abc":
        metadata = {"namespace": namespace, "name": name, "labels": {"app": name}}
        await api.create(SERVICE_ACCOUNTS, {"metadata": metadata})
    return [
        await names(SERVICE_ACCOUNTS, labels="app in (a, c)"),
        await names(SERVICE_ACCOUNTS, labels="app,app notin (a)", fields="metadata.name!=b"),
        await names(PODS, fields="spec.nodeName=nowhere"),
        await names(VOLUME_ATTACHMENTS, fields="spec.nodeName=nowhere"),
    ]


def test_it_answers_as_the_real_api_server_does(control_plane):
    async def answers(api):
        namespace = (await api.create(NAMESPACES, {"metadata": {"generateName": "t-"}}))["metadata"]["name"]
        return [await each(api, namespace) for each in (life_of_a_record, evictions, selections)]

    async def real_answers():
        async with connect(control_plane.kubeconfig) as api:
            return await answers(api)

    assert asyncio.run(answers(KubeApi(ApiServer(Store(time.time))))) == asyncio.run(real_answers())
