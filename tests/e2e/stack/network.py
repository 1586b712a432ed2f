"""One stack's addresses and routes, in the outer network namespace."""

import fcntl
import subprocess
from contextlib import contextmanager
from ipaddress import ip_network

from tests.e2e.host.outer import RUN

_RANGES = list(ip_network("10.0.0.0/8").subnets(new_prefix=12))
_NOBODY = "169.254.0.1"


class Network:
    def __init__(self, number, node_root):
        self.number = number
        self._root = node_root
        self._range = _RANGES[number]
        self._nodes, *_, self.services = self._range.subnets(new_prefix=16)
        # The control plane, DNS and the shards.
        self.address = str(self._nodes[1])

    def node_address(self, serial):
        return str(self._nodes[256 + serial])

    def pod_range(self, serial):
        return str(ip_network((self._range[2**16 + 256 * serial], 24)))

    def connect(self, serial, pid):
        """Gives the network namespace of this process a link, eth0, and routes its Node and pods there."""
        link, node = self._link(serial), self.node_address(serial)
        self._ip(
            f"link add {link} type veth peer name eth0 netns {pid}",
            f"link set {link} up",
            f"route add {node} dev {link} src {self.address}",
            f"route add {self.pod_range(serial)} via {node} dev {link} src {self.address}",
        )

    def disconnect(self, serial):
        self._ip(f"link delete {self._link(serial)}")

    def open(self):
        """Packets for a dead VM go to a link that nobody reads, so that it is silent, as in a cloud."""
        sink = f"sink{self.number}"
        self._ip(
            f"address add {self.address}/32 dev lo",
            f"link add {sink} up type veth peer name {sink}end",
            f"link set {sink}end up",
            f"neighbour add {_NOBODY} lladdr 02:00:00:00:00:01 dev {sink} nud permanent",
            f"route add {self._range} via {_NOBODY} dev {sink} onlink src {self.address}",
        )

    def close(self):
        self._ip(f"link delete sink{self.number}", f"address delete {self.address}/32 dev lo")

    def _link(self, serial):
        return f"vm{self.number}x{serial}"

    def _ip(self, *commands):
        argv = ["chroot", self._root, "ip", "-batch", "-"]
        result = subprocess.run(argv, input="\n".join(commands), capture_output=True, text=True)
        assert result.returncode == 0, result.stderr


@contextmanager
def free_network(node_root):
    """Ranges that no other stack of this run has at the moment."""
    for number in range(len(_RANGES)):
        with (RUN / f"network-{number}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            network = Network(number, node_root)
            network.open()
            try:
                yield network
            finally:
                network.close()
            return
    raise RuntimeError(f"At most {len(_RANGES)} stacks can run side by side: lower WORKERS.")
