"""Which instances a synchronous Cluster cannot take writes without."""

from cnpg_nstance.postgres.plan.observe.instances import Instance
from cnpg_nstance.postgres.plan.observe.view import View


def is_needed(view: View, instance: Instance) -> bool:
    """Whether commits would wait while it restarts. A primary hands over first, to any of its replicas."""
    others, number = view.others(instance), view.cluster.synchronous_replicas
    leaders = others if view.is_primary(instance) else list(filter(view.is_primary, others))
    if 0 < len(others) <= number:
        return True
    return any(len(_standbys(view, leader) - {instance.name}) < number for leader in leaders)


def is_short(view: View) -> bool:
    """Whether commits wait now, for lack of Ready replicas."""
    ready = {each.name for each in view.instances if each.ready}
    primary = view.primary
    return primary is not None and len(_standbys(view, primary) & ready) < view.cluster.synchronous_replicas


def _standbys(view: View, primary: Instance) -> set[str]:
    """With failure-domain keys only the replicas in another domain count, unless there are too few."""
    domains, replicas = view.cluster.failure_domains, {each.name for each in view.others(primary)}
    apart = {name for name in replicas & domains.keys() if domains[name] != domains.get(primary.name)}
    applies = primary.name in domains and len(apart) >= view.cluster.synchronous_replicas
    return apart if applies else replicas
