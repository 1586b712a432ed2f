"""A VM: namespaces and a cgroup of its own, running containerd, kube-proxy and a kubelet."""

import asyncio
import json
import os
import shutil
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.e2e.host import cgroups, runs
from tests.e2e.host.images import PAUSE
from tests.e2e.host.outer import RUN
from tests.e2e.stack.controlplane import as_node

# GiB. The types differ only in the memory that their kubelets offer.
INSTANCE_TYPES = {"small": 2, "large": 4}

_BOOT = Path(__file__).with_name("boot.sh")
_NAMESPACES = ("--net", "--mount", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child")
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE}"
disable_apparmor = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "/etc/node/cni"}}
"""


@dataclass(frozen=True)
class Site:
    """What the VMs of one stack share."""

    assets: object
    network: object
    kubeconfig: Path
    state: Path
    logs: Path

    @property
    def volumes(self):
        """Holds a folder for each network volume."""
        return self.state / "volumes"


@dataclass
class Vm:
    site: Site = field(repr=False)
    serial: int
    name: str
    zone: str
    instance_type: str
    taint: str = ""
    # Empty for an ordinary Node's VM, which no shard knows.
    instance_id: str = ""
    # "its shard", "a power loss" or "its deadline".
    ended_by: str = ""
    # What its cloud calls it, where that is neither "running" for a live VM nor "deleted" for an ended one.
    state: str = ""
    # The database pods that were on it as it ended.
    pods_at_end: tuple = ()
    _process: asyncio.subprocess.Process | None = field(default=None, repr=False)

    @property
    def provider_id(self):
        return f"i-{self.serial:017x}"

    @property
    def var(self):
        """Its /var, which goes with it."""
        return self._folder / "var"

    @property
    def powered(self):
        return self._process is not None

    @property
    def network_namespace(self):
        return f"/proc/{self._process.pid}/ns/net"

    async def power_on(self):
        site, logs = self.site, self.site.logs / self.name
        for folder in (logs, self.var, self._folder / "root", self._folder / "work"):
            folder.mkdir(parents=True, exist_ok=True)
        (self.var / "run").symlink_to("/run")
        for name, content in self._files().items():
            (path := self._folder / "disk" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
        cgroups.create(self._group)
        env = {
            "PATH": "/usr/sbin:/usr/bin",
            "FOLDER": self._folder,
            "LOGS": logs,
            "VOLUMES": site.volumes,
            "NODE_ROOT": site.assets.node_root,
            "IMAGE_STORE": site.assets.image_store,
            "KUBERNETES": site.assets.kubernetes,
            "HIERARCHIES": "" if cgroups.is_v2() else " ".join(each.parts[4] for each in self._group),
            "NAME": self.name,
            "ADDRESS": self.address,
            "GATEWAY": site.network.address,
            "LABELS": f"topology.kubernetes.io/zone={self.zone},"
            f"node.kubernetes.io/instance-type={self.instance_type}",
            "TAINT": self.taint,
        }
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            *cgroups.joining(self._group),
            *("unshare", *_NAMESPACES, "sh", _BOOT),
            env=env,
            stdin=pipe,
            stdout=pipe,
            start_new_session=True,
        )
        assert await process.stdout.readline(), f"{self.name} got no namespaces"
        site.network.connect(self.serial, process.pid)
        process.stdin.write(b"\n")
        self._process = process

    async def power_off(self):
        process, self._process = self._process, None
        if process:
            assert process.returncode is None, f"{self.name} had crashed: see {self.site.logs / self.name}"
            # The link first, so that no FIN or RST tells its peers.
            self.site.network.disconnect(self.serial)
            cgroups.freeze(self._group, False)
            process.kill()
            await process.wait()
            await asyncio.to_thread(cgroups.remove, self._group)
            await asyncio.to_thread(shutil.rmtree, self._folder)

    async def shut_down(self, patience):
        """As a guest does: the kubelet exits, and PostgreSQL gets SIGTERM and that many seconds to stop."""
        assert await self.run("sh", "-c", ": >/run/stopping")
        assert self._signal("kubelet", signal.SIGTERM)
        assert self._signal("manager", signal.SIGTERM)
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                while self._signal("manager", 0):
                    await asyncio.sleep(0.2)

    async def freeze(self, seconds):
        """As in a live migration: nothing in it runs, and its kernel answers no packet."""
        await self.drop_packets(on=True)
        cgroups.freeze(self._group, True)
        await asyncio.sleep(seconds)
        cgroups.freeze(self._group, False)
        await self.drop_packets(on=False)

    def weigh(self, times):
        """Under load, it gets this many times the CPU of another VM."""
        with suppress(OSError):  # it has just ended
            cgroups.weigh(self._group, times)

    def _signal(self, program, number):
        """Returns whether the VM runs that program."""
        found = False
        for pid in cgroups.processes(self._group):
            with suppress(FileNotFoundError, ProcessLookupError):
                if Path(f"/proc/{pid}/comm").read_text().strip() == program:
                    os.kill(pid, number)
                    found = True
        return found

    async def run(self, *argv):
        """Runs a command inside the VM, and returns whether it succeeded."""
        ns = f"/proc/{self._process.pid}/ns"
        enter = ["nsenter", f"--mount={ns}/mnt", f"--net={ns}/net", f"--pid={ns}/pid_for_children"]
        return await (await asyncio.create_subprocess_exec(*enter, *argv)).wait() == 0

    async def drop_packets(self, *, on, port=None, peer_port=None, spare=None):
        """Silently, at its link: those of one port, its own or a peer's, or all but those of one address."""
        for chain, link, peer, own_port, other_port in (
            ("PREROUTING", "-i", "-s", "--dport", "--sport"),
            ("POSTROUTING", "-o", "-d", "--sport", "--dport"),
        ):
            rule = ["-A" if on else "-D", chain, link, "eth0", "-j", "DROP"]
            rule += ["-p", "tcp", own_port, str(port)] if port else []
            rule += ["-p", "tcp", other_port, str(peer_port)] if peer_port else []
            rule += ["!", peer, spare] if spare else []
            assert await self.run("/usr/sbin/iptables", "-w", "-t", "mangle", *rule)

    @property
    def address(self):
        return self.site.network.node_address(self.serial)

    @property
    def _folder(self):
        return self.site.state / str(self.serial)

    @property
    def _group(self):
        return runs.group_of(RUN, f"{self.site.state.name}-{self.serial}")

    def _files(self):
        site = self.site
        ranges = [[{"subnet": site.network.pod_range(self.serial)}]]
        ipam = {"type": "host-local", "ranges": ranges, "routes": [{"dst": "0.0.0.0/0"}]}
        cni = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ipam}]}
        return {
            "etc/hosts": f"127.0.0.1 localhost {self.name}\n",
            "etc/machine-id": f"{self.serial:032x}\n",
            "etc/resolv.conf": "",
            "etc/node/containerd.toml": _CONTAINERD,
            "etc/node/cni/pods.conflist": json.dumps(cni),
            "etc/node/kubelet.yaml": yaml.safe_dump(self._kubelet_config()),
            "etc/node/admin.kubeconfig": site.kubeconfig.read_text(),
            "etc/node/node.kubeconfig": as_node(site.kubeconfig, self.name),
        }

    def _kubelet_config(self):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "providerID": f"aws:///{self.zone}/{self.provider_id}",
            "clusterDNS": [self.site.network.address],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "nodeStatusUpdateFrequency": "2s",  # as in the example template
            "cgroupDriver": "cgroupfs",
            "systemReserved": {"memory": str(max(memory - INSTANCE_TYPES[self.instance_type] * 2**30, 0))},
            # Only this run's namespaces can reach its port.
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            # The host's disk, swap and cores are shared, so the kubelet must not act on what it sees of them.
            "evictionHard": {"memory.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "failSwapOn": False,
            "cpuCFSQuota": False,
            "oomScoreAdj": 0,
        }
