"""Core and memory budgets, on made-up hosts."""

import math
import mmap
import os
from pathlib import Path

import psutil
import pytest

from expertmesh.core.budget import PROCESS_BYTES, kv_capacity
from expertmesh.core.config import EngineConfig
from expertmesh.core.errors import HostError
from expertmesh.core.host import available_memory, core_budget
from expertmesh.core.kv_layout import KvLayout
from expertmesh.kv_cache import worker
from expertmesh.models.checkpoint import Checkpoint
from expertmesh_orchestrator.policy.placement import even_placement
from expertmesh_orchestrator.policy.topology import plan_workers

GROUPS = "sys/fs/cgroup"


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    monkeypatch.setattr(psutil, "cpu_percent", lambda *_, **__: [90, 90, 0, 90, 0, 0, 90, 90])

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content + "\n")
        return tmp_path

    return write


@pytest.fixture
def spec(moe):
    return Checkpoint(moe).spec


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, list(range(8))),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                f"{GROUPS}/a/b/cpu.max": "max 100",
                f"{GROUPS}/a/cpu.max": "250 100",
            },
            [4, 5],
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/hidden",
                f"{GROUPS}/cpu,cpuacct/cpu.cfs_quota_us": "50",
                f"{GROUPS}/cpu,cpuacct/cpu.cfs_period_us": "100",
                "sys/devices/system/cpu/cpu4/topology/thread_siblings_list": "2",
                "sys/devices/system/cpu/cpu5/topology/thread_siblings_list": "2",
            },
            [2],
        ),
        (
            {f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": str(n // 2) for n in range(8)},
            [0, 2, 4, 6],
        ),
    ],
)
def test_the_core_budget_takes_idle_physical_cores_within_the_quota(host, files, cores):
    assert core_budget(root=host(files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/",
            f"{GROUPS}/memory.max": "1000",
            f"{GROUPS}/memory.current": "990",
            f"{GROUPS}/memory.stat": "anon 290\nactive_file 200\ninactive_file 500",
        },
        {
            "proc/self/cgroup": "4:memory:/job",
            f"{GROUPS}/memory/job/memory.limit_in_bytes": "1000",
            f"{GROUPS}/memory/job/memory.usage_in_bytes": "990",
            f"{GROUPS}/memory/job/memory.stat": "total_active_file 200\ntotal_inactive_file 500",
        },
    ],
)
def test_page_cache_within_a_memory_limit_counts_as_free(host, files):
    assert available_memory(host(files)) == 710


def test_the_kv_cache_gets_what_weights_and_processes_leave(spec):
    block, gigabyte = KvLayout(spec, EngineConfig()).block_bytes, 10**9
    spare = 4 * gigabyte - 2 * PROCESS_BYTES
    assert (
        kv_capacity(EngineConfig(memory_gb=4), spec, gigabyte, 2, 99 * gigabyte)
        == (spare - gigabyte) // block
    )
    assert kv_capacity(EngineConfig(), spec, gigabyte, 2, 4 * gigabyte) == (spare - gigabyte) // block // 2
    assert (
        kv_capacity(EngineConfig(memory_gb=4), spec, 50 * gigabyte, 2, 99 * gigabyte) == spare // 4 // block
    )
    with pytest.raises(HostError, match=r"not enough memory: .* but 200.0 MB is available"):
        kv_capacity(EngineConfig(), spec, gigabyte, 2, gigabyte // 5)


def test_the_pool_takes_memory_a_slab_at_a_time_and_only_while_there_is_some(spec, monkeypatch):
    cache = worker.KvCacheWorker(KvLayout(spec, EngineConfig()), capacity=10**6)

    def committed():
        return Path(f"/proc/self/fd/{cache.pool.descriptor}").stat().st_blocks * 512

    assert committed() == 0
    cache.allocate(1)
    block = KvLayout(spec, EngineConfig()).block_bytes
    assert committed() == math.ceil(worker.SLAB_BYTES // block * block / mmap.PAGESIZE) * mmap.PAGESIZE
    assert not cache.prepare()
    monkeypatch.setattr(worker, "available_memory", lambda: worker.HEADROOM_BYTES)
    assert len(cache.allocate(10**5)) == worker.SLAB_BYTES // block - 1


@pytest.mark.parametrize(
    ("cores", "workers", "expected"),
    [
        ([2, 3, 5, 7, 9], 2, [([2, 3], True), ([5, 7, 9], True)]),
        ([0, 1], 3, [([0], False), ([1], False), ([0], False)]),
    ],
)
def test_expert_workers_divide_the_cores_or_share_them_without_spinning(cores, workers, expected):
    plans = plan_workers(cores, workers)
    assert [(plan.cpus, plan.spins) for plan in plans if plan.service == "experts"] == expected


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
def test_an_even_placement_holds_each_expert_once(spec, workers):
    held = even_placement(spec, workers).held
    for layer in spec.routed_layers:
        assert sorted(expert for one in held for expert in one[layer]) == list(range(7))
        assert max(len(one[layer]) for one in held) == -(-7 // workers)


def test_an_idle_pool_commits_a_bounded_reserve(spec):
    cache = worker.KvCacheWorker(KvLayout(spec, EngineConfig()), capacity=10**6)
    block = KvLayout(spec, EngineConfig()).block_bytes
    slabs = math.ceil((worker.RESERVE_BYTES // block) / (worker.SLAB_BYTES // block))
    assert len(list(iter(cache.prepare, False))) == slabs
