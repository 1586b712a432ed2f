"""`sandbox up` for tests: with more actions on its control socket, and a second plugin.

python -m tests.harness.sandbox_up SOCKET FLAG...
"""

import os
import sys
from dataclasses import asdict
from pathlib import Path

os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # before gRPC is imported

from cnpg_nstance.cli.sandbox import up
from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox import runner
from cnpg_nstance.sandbox.actions import Actions
from cnpg_nstance.sandbox.faults import Fault
from cnpg_nstance.sandbox.folder import Folder
from tests.harness.clients import Clients
from tests.harness.commits import UsedPostgres
from tests.harness.shard_levers import fail_over, freeze, thaw


class Levers(Actions):
    def __init__(self, simulation, shards):
        super().__init__(simulation, shards)
        self._postgres, self._timings = simulation.postgres, simulation.world.timings

    async def fault(self, name, scope, on):
        self._faults.switch(Fault(name), scope, on)

    async def shard(self, name, state):
        shard = self._shards[name]
        match state:
            case "down":
                await shard.stop()
            case "frozen":
                freeze(shard)
            case "failover":
                await fail_over(shard)
            case "up":
                thaw(shard)
                await shard.start()
            case _:
                raise UserError(f"A shard cannot be {state}.")

    async def connect(self, namespace, cluster, clients):
        self._postgres.connect((namespace, cluster), Clients(**clients))

    async def lag(self, namespace, cluster, instance, seconds):
        self._postgres.set_lag((namespace, cluster), instance, seconds)

    async def skip_delays(self, steps):
        vars(self._timings).update(dict.fromkeys(steps, 0))

    async def tally(self, namespace, cluster):
        return asdict(self._postgres.tally((namespace, cluster)))

    async def calls(self):
        calls = [
            {"shard": name, **asdict(call)}
            for name, shard in self._shards.items()
            for call in shard.core.calls
        ]
        return sorted(calls, key=lambda call: call["time"])


if __name__ == "__main__":
    flags = up.make_context("up", sys.argv[2:]).params
    folder = Folder(flags.pop("root"))
    options = runner.Options(
        **flags, other_plugins=(Path(sys.argv[1]),), actions=Levers, postgres=UsedPostgres
    )
    runner.up(folder, options, lambda summary: print("The sandbox is ready.", flush=True))
