"""An identity in a directory, for the command line: ca.crt, tls.key and tls.crt."""

from pathlib import Path

from cnpg_nstance.errors import UserError
from cnpg_nstance.nstance.keys import Identity, new_key, public_key_of, trust_only
from cnpg_nstance.nstance.shard import register
from cnpg_nstance.text.files import write_whole


def load_identity(directory: Path) -> Identity:
    try:
        ca, certificate, key = ((directory / name).read_bytes() for name in ("ca.crt", "tls.crt", "tls.key"))
        return Identity.parse(ca.decode(), certificate, key)
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}. Run `cnpg-nstance shard register` first."
        ) from None
    except ValueError as error:
        raise UserError(f"The identity in {directory} is unusable: {error}.") from None


def save_certificate(directory: Path, certificate: bytes) -> None:
    _write(directory / "tls.crt", certificate)


async def register_into(directory: Path, address: str, ca: str, nonce: str) -> Identity:
    """The key is stored first and used again on a retry, since a shard binds the nonce to it."""
    key_file = directory / "tls.key"
    try:
        trust = trust_only(ca)
        if not key_file.exists():
            _write(key_file, new_key())
        key = key_file.read_bytes()
        public_key = public_key_of(key)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot register: {error}.") from None
    certificate = await register(address, address, trust, nonce, public_key)
    _write(directory / "ca.crt", ca.encode())
    save_certificate(directory, certificate)
    return load_identity(directory)


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, and for the owner's eyes only."""
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, content, 0o600)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None
