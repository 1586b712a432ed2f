"""What the tests expect of an event."""


def assert_unharmed(db, outcome):
    assert outcome.verdict.problems == []
    assert outcome.settled, f"the Cluster is not healthy, or has other VMs than its own: {db.leftovers()}"
    assert ended_under_pods(db) == []


def ended_under_pods(db):
    """A power loss or a stop is not the plugin's doing."""
    return [
        f"{vm.name} was ended by {vm.ended_by} under {', '.join(vm.pods_at_end)}"
        for vm in db.stack.cloud.vms.values()
        if vm.pods_at_end and vm.ended_by not in ("a power loss", "its owner")
    ]


def promotions(db):
    """As the writers saw them."""
    return len({each.server.rpartition(" ")[2] for each in db.application.tries if each.serial}) - 1
