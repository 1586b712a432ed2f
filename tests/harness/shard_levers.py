"""What happens to a real shard, and what only tests do to the embedded one. They reach into its parts."""


def freeze(server):
    """Pass no byte either way. The shard's own work, drain deadlines included, goes on."""
    server._registration.flowing.clear()
    server._operator.flowing.clear()


def thaw(server):
    server._registration.flowing.set()
    server._operator.flowing.set()


async def fail_over(server, *, rebuild_seconds=0):
    await server.stop()
    forget_local_state(server.core, rebuild_seconds)
    await server.start()


def forget_local_state(core, rebuild_seconds=0):
    """Become a newly elected server, between two runs.

    Drains are lost, and every managed VM looks drifted. An old shard also forgets which nonces
    were used, and for `rebuild_seconds` finds no instance.
    """
    for row in core.store.instances():
        core.store.update(row.id, drain_started_at=None, delete_at=None, launch_hash="lost")
    if core.old:
        core.store._db.execute("DELETE FROM nonces")
        rebuilt_at = core.clock() + rebuild_seconds

        def find(tenant, instance_id):
            row = type(core)._find(core, tenant, instance_id)
            return None if core.clock() < rebuilt_at else row

        core._find = find


async def agent_silent(core, instance_id, deadline=None):
    """The deadline is in seconds from now, and defaults to the group's drain timeout."""
    return await core._reconciler.check_health(core._known(instance_id).id, silent=True, deadline=deadline)


def agent_registered(core, instance_id):
    core.store.update(core._known(instance_id).id, agent_registered=True)


def has_subscriber(stream, tenant):
    return stream._key(tenant) in stream._holders
