"""The hook servers of one process. One whose certificates are unusable waits, and holds up no other."""

import logging
from pathlib import Path

from cnpg_nstance.config.model import Config
from cnpg_nstance.hooks.relay import Relay
from cnpg_nstance.hooks.server import BadCertificate, HookServer, TlsListener

log = logging.getLogger(__name__)


class Listeners:
    def __init__(
        self, config: Config | None, relay: Relay, tls: TlsListener | None, plugin_path: Path | None
    ) -> None:
        # TLS first: it has a setting that gRPC reads only when it is first used.
        self._servers = [HookServer(config, relay, tls=tls, observe=relay.observe)] if tls else []
        if plugin_path:
            self._servers.append(HookServer(config, relay, plugin_path=plugin_path, observe=relay.observe))
        self.waiting = list(self._servers)
        self._problem = ""

    @property
    def answers(self) -> bool:
        return len(self.waiting) < len(self._servers)

    def start(self) -> None:
        """Starts those that are waiting, if they can. Raises UserError for an address that cannot be used."""
        for server in list(self.waiting):
            try:
                server.start()
            except BadCertificate as error:
                if str(error) != self._problem:
                    log.error("no hook is served over mTLS for now: %s", error)
                self._problem = str(error)
            else:
                self.waiting.remove(server)
                log.info("serving hooks")

    def use(self, config: Config) -> None:
        for server in self._servers:
            server.use(config)

    def certificate_expiry(self) -> dict[str, float]:
        return {name: at for server in self._servers for name, at in server.certificate_expiry().items()}

    def stop(self, grace: float) -> None:
        for server in self._servers:
            server.stop(grace)
