"""How commands and tests reach a running sandbox: one JSON request and answer per connection."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from cnpg_nstance.errors import UserError
from cnpg_nstance.sandbox.folder import Folder

_TIMEOUT = 120


def ask(root: Path, action: str, **arguments: Any) -> Any:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT)
            connection.connect(str(Folder(root).control_socket))
            connection.sendall(json.dumps([action, arguments]).encode())
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as stream:
                answer = json.load(stream)
    except (OSError, ValueError):
        raise UserError(
            f"No sandbox answers in {root}. Start one: cnpg-nstance sandbox up --dir {root}"
        ) from None
    if "error" in answer:
        raise UserError(answer["error"])
    return answer["result"]


async def serve(path: Path, actions: object) -> asyncio.Server:
    """Each action is the coroutine method of its name."""

    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            name, arguments = json.loads(await reader.read())
            action: Callable[..., Awaitable[object]] = getattr(actions, name)
            try:
                reply = {"result": await action(**arguments)}
            except UserError as error:
                reply = {"error": str(error)}
            writer.write(json.dumps(reply).encode())
            await writer.drain()

    return await asyncio.start_unix_server(answer, path)
