"""A provider that starts nothing: each VM is an entry in a list."""

from pathlib import Path

import msgspec

from cnpg_nstance.errors import UserError
from cnpg_nstance.shardserver.provider import Launch, Launched, VmMissing
from cnpg_nstance.text.files import write_whole


class _File(msgspec.Struct):
    version: int
    vms: dict[str, Launch]


class SimulatedProvider:
    def __init__(self, path: Path | None = None) -> None:
        """With `path` the VMs outlive the process, as a cloud's would."""
        self._path = path
        self.vms: dict[str, Launch] = {}
        if path and path.exists():
            try:
                self.vms = msgspec.json.decode(path.read_bytes(), type=_File).vms
            except msgspec.DecodeError as error:
                raise UserError(f"{path} is not a list of simulated VMs: {error}") from None

    async def launch(self, request: Launch) -> Launched:
        provider_id = f"i-{request.instance_id[-12:]}"
        self.vms[provider_id] = request
        self._save()
        return Launched(provider_id)

    async def status(self, provider_id: str) -> str:
        if provider_id not in self.vms:
            raise VmMissing
        return "running"

    async def terminate(self, provider_id: str) -> None:
        self.vms.pop(provider_id, None)
        self._save()

    def _save(self) -> None:
        if self._path:
            write_whole(self._path, msgspec.json.encode(_File(1, self.vms)))
