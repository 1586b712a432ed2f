"""A new primary gets its role label from the plugin, without waiting for CloudNativePG."""

import asyncio

import pytest

from cnpg_nstance.cnpg.objects import role_labels
from cnpg_nstance.kube.resources import CLUSTERS, PODS
from cnpg_nstance.sandbox.objects import ROLE_LABEL, label
from tests.harness.virtual.script import holds_for, until
from tests.harness.virtual.story import Database, story


def labelled(db):
    return [name for name, pod in db.pods().items() if label(pod, ROLE_LABEL) == "primary"]


def set_labels(db, instance, labels):
    db.store.patch(PODS, db.key[0], instance, {"metadata": {"labels": labels}})


async def promote_without_the_operator(db):
    """It has taken the old primary's label, and is busy from then on."""
    db.store.patch(CLUSTERS, *db.key, {"status": {"targetPrimary": "db-2"}}, "status")
    await until(lambda: not labelled(db), "the old primary's label to go")
    db.stage.process.hooks = {}


@story()
async def test_the_label_follows_the_promotion_and_never_leads_it(stage):
    db = await Database(stage).start(3)
    await promote_without_the_operator(db)
    await until(lambda: labelled(db) or db.primary() == "db-2", "the promotion")
    assert db.primary() == "db-2"
    await asyncio.sleep(0.1)
    assert labelled(db) == ["db-2"]
    assert label(db.pod("db-2"), "role") == "primary"


@pytest.mark.parametrize("reason", ["another has it", "a new pod", "disabled"])
@story()
async def test_the_label_is_left_to_cloudnativepg(stage, reason):
    db = await Database(stage).start(3)
    await promote_without_the_operator(db)
    if reason == "another has it":
        set_labels(db, "db-1", role_labels("primary"))
    elif reason == "a new pod":
        set_labels(db, "db-2", dict.fromkeys(role_labels("")))
    else:
        db.annotate("cnpg.io/reconciliationLoop", "disabled")
    await until(lambda: db.primary() == "db-2", "the promotion")
    assert await holds_for(10, lambda: "db-2" not in labelled(db))
