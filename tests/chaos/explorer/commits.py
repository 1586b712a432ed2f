"""Whether lost commits are the plugin's doing.

Asynchronous replication loses commits when a primary dies, plugin or not. So a loss is excused if the
Cluster has suffered a blow from outside since it was last whole. Notices of 120 s or more on network
volumes, holds and crashes of the plugin are no such blow. And once the plugin itself deletes the pod of a
running primary, earlier blows excuse nothing.
"""

import asyncio

# A failed create is tried again within this time, so the supply of VMs is not back to normal before.
AFTERMATH_SECONDS = 300


class Commits:
    def __init__(self, subject):
        self._subject = subject
        self._excused = False
        self._lasting = 0
        self._calm_at = 0
        self._lost, self._diverged = 0, set()

    def blow(self):
        self._excused = True

    def begin_trouble(self):
        self._excused = True
        self._lasting += 1

    def end_trouble(self):
        self._lasting -= 1
        self._calm_at = asyncio.get_running_loop().time() + AFTERMATH_SECONDS

    def forget_blows_if_whole(self):
        calm = not self._lasting and asyncio.get_running_loop().time() >= self._calm_at
        if self._excused and calm and self._subject.is_whole():
            self._excused = False

    def primary_deleted_by_plugin(self):
        # On a local volume its commits may be going down with the VM, whatever the plugin does.
        self._excused &= self._subject.local

    def new_harm(self):
        """What has been lost without excuse since the last call, in words. Empty if nothing has."""
        if not self._subject.cluster:
            return ""
        tally = self._subject.tally()
        lost, diverged = tally.lost - self._lost, sorted(set(tally.diverged) - self._diverged)
        self._lost, self._diverged = max(tally.lost, self._lost), set(tally.diverged)
        harms = [f"{lost} acknowledged commits were lost"] * (lost > 0)
        harms += [f"{name} diverged" for name in diverged]
        return "" if self._excused else ", and ".join(harms)
