"""The CNPG-I services and their listeners."""

from cnpg_nstance.hooks.server import HookServer, TlsListener

__all__ = ["HookServer", "TlsListener"]
