"""The cores and memory that this process may use, as its affinity and its control groups allow."""

import os
import random
from collections.abc import Iterator
from pathlib import Path

import psutil

from expertmesh.core.errors import ConfigError

LOAD_SAMPLE_SECONDS = 0.05


def core_budget(threads: int | None = None, root: Path = Path("/")) -> list[int]:
    """The CPUs for all of a host's services: by default one on each physical core, within the quota."""
    first_threads: dict[str, int] = {}
    allowed = sorted(os.sched_getaffinity(0))
    for cpu in allowed:
        siblings = _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        first_threads.setdefault(siblings or str(cpu), cpu)
    cores = list(first_threads.values())
    count = threads or max(1, min(len(cores), int(cpu_quota(root) or len(cores))))
    if count > len(allowed):
        raise ConfigError(f"threads is {threads}, but this process may run on only {len(allowed)} CPUs")
    if count >= len(cores):
        return (cores + [cpu for cpu in allowed if cpu not in cores])[:count]
    # Containers with quotas all see every core. If each pinned itself to the first few, they would collide.
    load = dict(enumerate(psutil.cpu_percent(LOAD_SAMPLE_SECONDS, percpu=True)))
    runs = [cores[start : start + count] for start in range(0, len(cores) - count + 1, count)]
    return min(runs, key=lambda run: (sum(load.get(cpu, 0) > 50 for cpu in run), random.random()))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be had without swapping. The page cache is reclaimable, so it counts as free."""
    available: int = psutil.virtual_memory().available
    for group in _control_groups("memory", root):
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _read(group / limit_file)).isdigit():
                statistics = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                cache = sum(int(statistics.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                available = min(available, int(limit) - int(_read(group / usage_file)) + cache)
    return max(available, 0)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """In cores."""
    quotas = []
    for group in _control_groups("cpu", root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _control_groups(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups and their ancestors, under either version of cgroups."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
