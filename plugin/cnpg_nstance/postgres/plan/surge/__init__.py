"""A surge: a new replica takes an instance's place, so that no write waits for the instance to restart.

1. A VM is created as a spare. Only once the pod would fit its Node is `instances` raised by one.
2. CloudNativePG clones the extra replica there.
3. The old instance leaves by an ordinary move: cordon, switchover, eviction, and then its claims are deleted.
4. `instances` is lowered while the old instance's Pending pod keeps CloudNativePG from making another.

A synchronous Cluster on network volumes needs only its primary's surge. Between steps 2 and 3 its replicas
move with their volumes, while the extra one keeps the quorum.

`machine.py` is the state machine, which writes to the Cluster. `shaping.py` fits the moves to its state.
"""
