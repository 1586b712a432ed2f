import pytest

from tests.harness.sandbox import Sandbox
from tests.harness.wait import wait_for
from tests.sandbox.clusterapi.user import SandboxUser, drop_the_plugins_role


@pytest.fixture(scope="package")
def own_sandbox(tmp_path_factory):
    """Not the shared one: this mode imports every group that it finds."""
    with Sandbox(tmp_path_factory.mktemp("capi"), "--boot-seconds=0.2", operator=None) as running:
        drop_the_plugins_role(running)
        yield running


@pytest.fixture
def user(own_sandbox):
    """Someone with a namespace and a group name of their own, and the mode running."""
    user = SandboxUser(own_sandbox)
    if not own_sandbox.plugin_running:
        user.start_mode()
    wait_for(lambda: user.has_secret("nstance-operator-cert"), "the plugin to register")
    return user
