"""What `doctor` says of the owner's Secret behind a Pooler."""

import base64
from dataclasses import replace

import pytest

from cnpg_nstance import names
from cnpg_nstance.commands.doctor.facts import Facts
from cnpg_nstance.commands.doctor.poolers import check_owners, owner_secrets
from cnpg_nstance.config.model import Defaults
from tests.harness.snapshots import CONFIG

KEY = base64.b64encode(bytes(range(32))).decode()
VERIFIER = f"SCRAM-SHA-256$4096:c2FsdHNhbHRzYWx0c2FsdA==${KEY}:{KEY}"
META = {"namespace": "shop", "name": "db"}


def facts(pause="true", pooler=None, default=False, **spec):
    stanza = {"name": names.PLUGIN, "parameters": {"pausePoolers": pause} if pause else {}}
    pooled = {"cluster": {"name": "db"}, "pgbouncer": {"poolMode": "transaction"}} | (pooler or {})
    return Facts(
        0,
        config=replace(CONFIG, defaults=Defaults("postgres", pause_poolers=default)),
        clusters=[{"metadata": META, "spec": {"plugins": [stanza]} | spec}],
        poolers=[{"metadata": META, "spec": pooled}],
    )


@pytest.mark.parametrize(
    ("given", "secret"),
    [
        (facts(), "db-app"),
        (facts(pause="", default=True), "db-app"),
        (facts(bootstrap={"initdb": {"database": "app"}}), "db-app"),
        (facts(replica={"primary": "db", "source": "other"}), "db-app"),
        *(
            (facts(bootstrap={kind: {"secret": {"name": "own"}}}), "own")
            for kind in ("initdb", "recovery", "pg_basebackup")
        ),
        (facts(pause=""), None),
        (facts(pause="false", default=True), None),
        (facts(plugins=[], default=True), None),
        (facts(pooler={"type": "ro"}), None),
        (facts(pooler={"pgbouncer": {"poolMode": "session"}}), None),
        (facts(pooler={"cluster": {"name": "other"}}), None),
        (facts(replica={"enabled": True}), None),
        (facts(replica={"primary": "other"}), None),
        (facts(bootstrap={"initdb": {"import": {"type": "monolith"}}}), None),
    ],
)
def test_which_secret_is_checked(given, secret):
    assert list(owner_secrets(given)) == ([("shop", "db", secret)] if secret else [])


@pytest.mark.parametrize(
    ("password", "level"),
    [
        (VERIFIER, "ok"),
        ("hunter2", "warn"),
        (VERIFIER + "\n", "warn"),
        (VERIFIER[:-4], "warn"),
        ("md5" + "a" * 32, "warn"),
    ],
)
def test_only_a_verifier_passes_and_no_password_is_printed(password, level):
    stored = base64.b64encode(password.encode()).decode()
    secrets = {("shop", "db-app"): {"data": {"password": stored}}}
    [finding] = check_owners(replace(facts(), owner_secrets=secrets))
    text = finding.message + finding.fix
    assert (finding.level, "shop/db-app" in text) == (level, True)
    assert not any(each in text for each in (password.strip(), stored, KEY))


@pytest.mark.parametrize(("secret", "cause"), [(None, "cannot be read"), ({}, "does not exist")])
def test_a_secret_that_was_not_seen_is_called_unchecked(secret, cause):
    [finding] = check_owners(replace(facts(), owner_secrets={("shop", "db-app"): secret}))
    assert (finding.level, "not checked" in finding.message, cause in finding.message) == ("warn", True, True)
