"""Checks of the admission policies that refuse a bad stanza at apply."""

from collections.abc import Iterator

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.findings import Finding, ok, warning
from cnpg_nstance.serve.admission_rules import rules_of
from cnpg_nstance.serve.lease_note import report_on
from cnpg_nstance.text.wording import listed


def check_installed(facts: Facts) -> Iterator[Finding]:
    if facts.install is None or not facts.install.serves_hooks:
        return
    if missing := [name for name, exists in facts.policy_parts.items() if exists is False]:
        yield warning(
            f"A bad stanza may not be refused at apply, since these are missing: {listed(missing)}.",
            "Apply this version's install again (docs/install.md).",
        )
    elif _has_other_rules(facts):
        yield warning(
            f"ParameterRules {names.PARAMETER_RULES} does not have the allow lists of the config in force, "
            "so apply may refuse a good stanza, or accept a bad one.",
            "The leader corrects it within seconds. If this lasts, its log says why it cannot.",
        )
    elif all(facts.policy_parts.values()):
        yield ok("The policies that refuse a bad stanza at apply are installed.")


def _has_other_rules(facts: Facts) -> bool:
    """Known only while the leader has the config that we have read."""
    if not (facts.parameter_rules and facts.config and facts.config_digest):
        return False
    is_in_force = report_on(facts.own_lease or {}).config == facts.config_digest
    return is_in_force and facts.parameter_rules.get("spec") != rules_of(facts.config)


def check_left_behind(facts: Facts) -> Iterator[Finding]:
    """They belong to the install, so they are leftovers only once that has gone."""
    bindings = (f"ValidatingAdmissionPolicyBinding {name}" for name in names.PARAMETER_POLICIES)
    if facts.installs == [] and (left := [name for name in bindings if facts.policy_parts.get(name)]):
        yield warning(
            f"No Deployment runs the plugin, but these still judge its stanza: {listed(left)}.",
            "kubectl delete --ignore-not-found -k manifests/policy && "
            "kubectl delete --ignore-not-found -f manifests/crds/parameterrules.yaml",
        )
