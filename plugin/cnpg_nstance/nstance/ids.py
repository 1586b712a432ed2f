"""Nstance instance ids: three letters, then a UUIDv7 in base32."""

import base64
import os
import re
import uuid

_ID = re.compile(r"[a-z]{3}[0-9a-hjkmnp-tv-z]{26}")
# Crockford's alphabet in RFC 4648's bit order: the two spare bits come last, unlike in a ULID.
_ALPHABET = bytes.maketrans(b"ABCDEFGHIJKLMNOPQRSTUVWXYZ234567", b"0123456789abcdefghjkmnpqrstvwxyz")


def instance_id_of(prefix: str, value: uuid.UUID) -> str:
    text = prefix + base64.b32encode(value.bytes).rstrip(b"=").translate(_ALPHABET).decode()
    if not is_instance_id(text):
        raise ValueError(f"an instance id's prefix is three lower-case letters, not {prefix!r}")
    return text


def new_instance_id(prefix: str, now: float) -> str:
    raw = bytearray(int(now * 1000).to_bytes(6) + os.urandom(10))
    raw[6] = raw[6] & 0x0F | 0x70  # version 7
    raw[8] = raw[8] & 0x3F | 0x80  # RFC 9562 variant
    return instance_id_of(prefix, uuid.UUID(bytes=bytes(raw)))


def is_instance_id(text: str) -> bool:
    return _ID.fullmatch(text) is not None


def named_after(node_name: str) -> str:
    """The instance id that is a Node's host name, as on Proxmox and GCP, or nothing."""
    host = node_name.partition(".")[0]
    return host if is_instance_id(host) else ""
