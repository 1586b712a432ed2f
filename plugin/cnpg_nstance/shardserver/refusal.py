"""How the shard says no."""

from typing import Literal

Code = Literal[
    "INVALID_ARGUMENT",
    "NOT_FOUND",
    "PERMISSION_DENIED",
    "FAILED_PRECONDITION",
    "INTERNAL",
    "UNAUTHENTICATED",
]


class Refusal(Exception):
    """A gRPC status by name. The texts are Nstance's, since clients must tell failures apart by them."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message)
        self.code = code


class Failure(Exception):
    """An inner step failed. Its caller adds a prefix and answers INTERNAL, as for nearly everything."""
