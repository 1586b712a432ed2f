"""Checks of the admission policies that refuse a bad stanza at apply."""

from collections.abc import Iterator

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, ok, warning
from cnpg_nstance.text.wording import listed


def check_installed(facts: Facts) -> Iterator[Finding]:
    if facts.install is None or not facts.install.serves_hooks:
        return
    if missing := [name for name, exists in facts.policy_parts.items() if exists is False]:
        yield warning(
            f"A bad stanza may not be refused at apply, since these are missing: {listed(missing)}.",
            "Apply this version's install again (docs/install.md).",
        )
    elif all(facts.policy_parts.values()):
        yield ok("The policies that refuse a bad stanza at apply are installed.")


def check_left_behind(facts: Facts) -> Iterator[Finding]:
    """They belong to the install, so they are leftovers only once that has gone."""
    bindings = (f"ValidatingAdmissionPolicyBinding {name}" for name in names.PARAMETER_POLICIES)
    if facts.installs == [] and (left := [name for name in bindings if facts.policy_parts.get(name)]):
        yield warning(
            f"No Deployment runs the plugin, but these still judge its stanza: {listed(left)}.",
            "kubectl delete --ignore-not-found -k manifests/policy && "
            "kubectl delete --ignore-not-found -f manifests/crds/parameterrules.yaml",
        )
