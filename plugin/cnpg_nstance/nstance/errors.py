"""What a call to a shard can raise, by what the caller does about it."""

import re

from cnpg_nstance.text.wording import printable


class ShardError(Exception):
    """`str()` is a sentence for users; `message` is the bare cause."""

    _sentence = "Shard {shard} failed: {message}"

    def __init__(self, shard: str, message: str) -> None:
        super().__init__(shard, message)
        self.shard = shard
        self.message = message

    def __str__(self) -> str:
        return self._sentence.format(shard=self.shard, message=printable(self.message))


class ShardUnavailable(ShardError):
    """No answer. Unless `sent` is False, the shard may have done what was asked."""

    _sentence = "Shard {shard} is unavailable: {message}"

    def __init__(self, shard: str, message: str, sent: bool = True) -> None:
        super().__init__(shard, message)
        self.sent = sent


class ShardRefused(ShardError):
    """The shard answered, and the answer was no."""

    _sentence = "Shard {shard} refused: {message}"


class InstanceNotFound(ShardRefused):
    """The shard itself has no such instance. An old shard also says so just after a failover."""

    _sentence = "Shard {shard} does not know the instance: {message}"


class NoProviderId(ShardRefused):
    """The instance's create is still running, or has failed."""

    _sentence = "Shard {shard} has no VM for the instance: {message}"


class ProviderFailed(ShardRefused):
    """The cloud's own error. A create that ends in one may have left a VM that the shard does not know."""

    _sentence = "The cloud provider of shard {shard} failed: {message}"


class NothingMade(ProviderFailed):
    """A create that failed before there was a VM, as for lack of room or quota. Trying again is free."""


class VmNotInCloud(ProviderFailed):
    """The shard has the instance, and its cloud does not. DeleteInstance does nothing about such a one."""


class IdInUse(ShardRefused):
    """An earlier create with this id reached the shard. No second VM was made."""

    _sentence = "Shard {shard} already has an instance with this id: {message}"


class GroupNotFound(ShardRefused):
    """The group must be made before an instance in it. The id is still free."""


class OnDemandUnsupported(ShardRefused):
    """An old shard, whose CreateInstance always fails."""

    _sentence = (
        "Shard {shard} is too old to create on-demand instances: upgrade it, "
        "or set shards.{shard}.mode: groups in the plugin's config"
    )


def is_unknown_name(refusal: str) -> bool:
    """Whether a shard or its cloud knows no such template, pool or type. Sold out is said in other words."""
    words = (
        r"template (\S+ )?not found|unknown subnet pool|no subnet pool|InvalidParameterValue.*instance ?type"
    )
    return re.search(words, refusal, re.IGNORECASE) is not None
