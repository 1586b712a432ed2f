"""An evacuation and a drain, as the database's clients see them."""

from cnpg_nstance import names
from cnpg_nstance.kube.resources import CLUSTERS
from cnpg_nstance.sandbox.objects import annotation
from tests.e2e import events
from tests.e2e.database import NAME, NAMESPACE, Database
from tests.e2e.expectations import assert_unharmed, promotions


def test_an_evacuation_of_the_primarys_zone(new_stack):
    db = Database(new_stack())
    zone = db.vm_of(db.primary).zone

    def evacuate(db):
        db.step(f"evacuate {zone}")
        asked = {"metadata": {"annotations": {names.EVACUATE_ANNOTATION: zone}}}
        db.stack.kube.patch(CLUSTERS, NAMESPACE, NAME, asked)
        db.stack.wait(lambda: annotation(db.cluster, names.EVACUATE_ANNOTATION), "the request")
        db.stack.wait(lambda: not annotation(db.cluster, names.EVACUATE_ANNOTATION), "its end")

    assert_unharmed(db, events.play(db, evacuate))
    assert zone not in [db.vm_of(instance).zone for instance in db.pods]
    assert (promotions(db), sum(bool(vm.instance_id) for vm in db.stack.cloud.vms.values())) == (1, 4)


def test_kubectl_drain_of_a_single_instance(new_stack):
    db = Database(new_stack(), instances=1, parameters={"onDrain": "replace"})
    old = db.vm_of(db.primary)

    def drain(db):
        db.step(f"drain {old.name}")
        db.stack.kubectl("drain", old.name, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=3m")
        db.stack.wait(lambda: old.ended_by, "the old VM to go")

    assert_unharmed(db, events.play(db, drain))
    assert old.ended_by == "its shard"
