"""HOST:PORT, as flags and the config spell it."""

import ipaddress
import re

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[^\]]+)\]|(?P<host>[A-Za-z0-9._-]{0,253})):(?P<port>[0-9]{1,5})")


def split_address(address: str) -> tuple[str, int]:
    """The host, which may be empty, and the port. Raises ValueError."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > 65535:
        raise ValueError("not HOST:PORT")
    if match["ipv6"]:
        ipaddress.IPv6Address(match["ipv6"])
    return match["ipv6"] or match["host"], int(match["port"])
