"""Whether an instance is to leave its VM, also before the plugin has seen the edit that says so."""

from cnpg_nstance.cnpg.parameters import ParameterError, Parameters, parse_parameters
from cnpg_nstance.postgres.plan.observe.wanted import Candidate, Wanted, in_words
from cnpg_nstance.postgres.record import Record, Settings, Spec
from cnpg_nstance.postgres.standing.listing import Listing


def parameters_of(listing: Listing) -> Parameters | None:
    """None if the Cluster asks for no VMs, or its stanza cannot be read."""
    if not (listing.cluster and listing.enabled) or listing.cluster.hibernated:
        return None
    try:
        return parse_parameters(listing.cluster.parameters, None)
    except ParameterError:
        return None


def why_outdated(listing: Listing, home: Record) -> str:
    """Of the VM that an instance runs on. Empty if it may stay."""
    if home.status.outdated or (asked := parameters_of(listing)) is None:
        return home.status.outdated
    requested = home.spec.replace or home.meta.deleting
    return in_words(_differences(asked, home.spec)) or ("a fresh VM was asked for" if requested else "")


def depends_on_defaults(asked: Parameters, spec: Spec) -> bool:
    """The Cluster has dropped a parameter. Only the plugin knows whether the default is another value."""
    had = spec.requested
    pairs = zip(
        (had.template, had.instance_type, had.subnet_pool),
        (asked.template, asked.instance_type, asked.subnet_pool),
        strict=True,
    )
    return any(old and not new for old, new in pairs) or bool(had.vars.keys() - asked.vars.keys())


def _differences(asked: Parameters, spec: Spec) -> dict[str, tuple[str, str]]:
    """By the planner's own rule, with the VM's settings in place of the config's defaults."""
    has = spec.settings
    settings = Settings(
        asked.template or has.template,
        asked.instance_type or has.instance_type,
        asked.subnet_pool or has.subnet_pool,
        {**has.vars, **asked.vars},
    )
    requested = Settings(asked.template, asked.instance_type, asked.subnet_pool, asked.vars, asked.revision)
    return Wanted(Candidate(settings, requested), from_parameters=True).differences(spec)
