"""`sizing: auto`: a pod's requests and PostgreSQL's settings follow its VM. docs/resize.md has the rules."""

from collections.abc import Mapping

import msgspec
from msgspec import Struct

from cnpg_nstance import names
from cnpg_nstance.cnpg.settings import HOT_STANDBY, whole_number
from cnpg_nstance.kube.meta import annotations_of
from cnpg_nstance.kube.resources import Json

CONTAINER = "bootstrap-sizing"
# An emptyDir that CloudNativePG mounts, so the settings end with the pod.
SCRATCH = "/controller"
SETTINGS = (
    *("shared_buffers", "effective_cache_size", "maintenance_work_mem", "work_mem"),
    *("max_parallel_workers_per_gather", "max_parallel_maintenance_workers"),
)
MEBIBYTE = 1000 << 20  # in thousandths, as quantities are kept
# Of what a VM has free. The rest is for a DaemonSet that comes later, or grows.
_SHARE = 0.8

# The formulas of `settings_for`, on the sizes that the kubelet gives. Those are right on any VM, and under a
# LimitRange. The include goes before custom.conf, so the Cluster's own settings win. No failure here may
# stop the instance, so the script always succeeds, and replaces postgresql.conf only with a whole copy.
SCRIPT = """
within() { echo $(($1 < $2 ? $2 : $1 > $3 ? $3 : $1)); }
size() {
  file=$2/cnpg-nstance.conf
  buffers=$((MEMORY_MB / 4)) && buffers=$(within $buffers 16 16000000)
  work=$(((MEMORY_MB - buffers) / (3 * $3))) half=$((CORES / 2))
  {
    [ "$4" = huge-pages ] || echo "shared_buffers = ${buffers}MB"
    echo "effective_cache_size = $(within $((MEMORY_MB * 3 / 4)) 48 16000000)MB"
    echo "maintenance_work_mem = $(within $((MEMORY_MB / 16)) 16 2047)MB"
    echo "work_mem = $(within $work 4 256)MB"
    echo "max_parallel_workers_per_gather = $(within $half 2 8)"
    echo "max_parallel_maintenance_workers = $(within $half 2 4)"
  } >"$file.new" && mv "$file.new" "$file" && cd "$1" || return
  ours="include_if_exists '$file'"
  while IFS= read -r line || [ -n "$line" ]; do
    [ "$line" = "$ours" ] && return
  done <postgresql.conf || [ -r postgresql.conf ] || return
  umask 077
  if copy >postgresql.conf.new && sync postgresql.conf.new; then
    mv postgresql.conf.new postgresql.conf
  else
    rm -f postgresql.conf.new
  fi
}
copy() {
  while IFS= read -r line || [ -n "$line" ]; do
    case $line in include*"'custom.conf'"*) [ -z "$ours" ] || printf '%s\\n' "$ours" || return; ours= ;; esac
    printf '%s\\n' "$line" || return
  done <postgresql.conf && { [ -z "$ours" ] || printf '%s\\n' "$ours"; }
}
(size "$@")
exit 0
"""


class Share(Struct, frozen=True, gc=False, array_like=True):
    """What a database pod may request on a VM, its sidecars included. Zero leaves the request out."""

    millicores: int = 0
    mebibytes: int = 0


class Sized(Struct, frozen=True, gc=False, omit_defaults=True):
    """What we did to a pod, as its annotation has it."""

    share: Share | None = None  # None if its VM was not known yet
    requests: tuple[str, ...] = ()  # the resources whose request is ours


def share_of(allocatable: Mapping[str, int], reserved: Mapping[str, int]) -> Share:
    cpu, memory = (max(allocatable.get(key, 0) - reserved.get(key, 0), 0) for key in ("cpu", "memory"))
    return Share(int(cpu * _SHARE), int(memory * _SHARE) // MEBIBYTE)


def requests_for(share: Share, beside: Mapping[str, int]) -> dict[str, str]:
    """Of PostgreSQL's container, when the pod's others request `beside`."""
    cpu, memory = (
        share.millicores - beside.get("cpu", 0),
        share.mebibytes + -beside.get("memory", 0) // MEBIBYTE,
    )
    return ({"cpu": f"{cpu}m"} if cpu > 0 else {}) | ({"memory": f"{memory}Mi"} if memory > 0 else {})


def connections_of(own: Mapping[str, str]) -> int:
    return whole_number(own.get("max_connections"), 0) or HOT_STANDBY["max_connections"]


def uses_huge_pages(resources: Mapping[str, object]) -> bool:
    """Buffers beyond its huge pages would crash PostgreSQL, so such a pod keeps its shared_buffers."""
    return any(name.startswith("hugepages-") for name in resources)


def settings_for(
    allocatable: Mapping[str, int], limits: Mapping[str, int], own: Mapping[str, str]
) -> dict[str, str]:
    """What an instance with these limits runs with on such a Node. `own` are the Cluster's settings."""
    size = {**allocatable, **limits}
    memory, cores = -(-size.get("memory", 0) // MEBIBYTE), -(-size.get("cpu", 0) // 1000)
    buffers = _within(memory // 4, 16, 16_000_000)
    values = (
        "" if uses_huge_pages(limits) else f"{buffers}MB",
        f"{_within(memory * 3 // 4, 48, 16_000_000)}MB",
        f"{_within(memory // 16, 16, 2047)}MB",
        f"{_within((memory - buffers) // (3 * connections_of(own)), 4, 256)}MB",
        str(_within(cores // 2, 2, 8)),
        str(_within(cores // 2, 2, 4)),
    )
    return {
        name: value for name, ours in zip(SETTINGS, values, strict=True) if (value := own.get(name, ours))
    }


def in_words(values: Mapping[str, str]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())


def read_sized(pod: Json) -> Sized | None:
    try:
        return msgspec.json.decode(annotations_of(pod)[names.SIZED_ANNOTATION], type=Sized)
    except (KeyError, msgspec.DecodeError):
        return None


def _within(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
