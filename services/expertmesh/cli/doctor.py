"""`doctor`."""

import os
from importlib.metadata import version
from pathlib import Path

from expertmesh.backends.cpu.ops import kernel_tier, runnable_tiers
from expertmesh.core.errors import format_bytes
from expertmesh.core.host import available_memory, core_budget, cpu_quota
from expertmesh.models.cache import cache_folder


def show_host() -> None:
    nodes = sorted(Path("/sys/devices/system/node").glob("node*/cpulist"))
    packed = sum(path.stat().st_size for path in cache_folder().glob("*/*/*"))
    facts = {
        "version": version("expertmesh"),
        "kernels": f"{kernel_tier()} (this CPU runs {', '.join(runnable_tiers())})",
        "CPUs allowed": len(os.sched_getaffinity(0)),
        "CPU quota": cpu_quota() or "none",
        "cores to be used": ",".join(map(str, core_budget())),
        "NUMA nodes": "; ".join(f"{node.parent.name} has CPUs {node.read_text().strip()}" for node in nodes),
        "memory available": format_bytes(available_memory()),
        "packed models": f"{format_bytes(packed)} in {cache_folder()}",
    }
    for name, value in facts.items():
        print(f"{name:<18}{value}")
