import ipaddress

import psutil
import pytest

from expertmesh import LLM
from tests.support.server import Server, run_cli
from tests.support.workload import OPTIONS, PROMPTS, alone


def test_each_service_is_a_process_of_its_own(server):
    workers = server.status()["workers"]
    services = ["gateway", "attention", "experts", "kv_cache", "sampling", "orchestrator"]
    assert [worker["service"] for worker in workers] == services
    assert len({worker["pid"] for worker in workers}) == 6
    assert {worker["pid"] for worker in workers} < {process.pid for process in server.family()}
    assert "kv_cache-0" in run_cli("status", "--url", server.url, "--api-key", "secret").stdout
    assert "give the server's key" in run_cli("status", "--url", server.url).stderr


def test_every_socket_is_on_loopback(server):
    connections = [one for process in server.family() for one in process.net_connections()]
    addresses = {ipaddress.ip_address(end.ip) for one in connections for end in (one.laddr, one.raddr) if end}
    assert sum(one.status == psutil.CONN_LISTEN for one in connections) > 6
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


def test_no_process_loads_torch(server):
    assert not [one for one in server.family() if any("libtorch" in area.path for area in one.memory_maps())]


def test_one_expert_worker_gives_the_in_process_answer(server, llm):
    assert server.answers(PROMPTS, OPTIONS) == alone(llm)


@pytest.mark.parametrize(("workers", "precision", "cache"), [(2, "int4", "int8"), (3, "int8", None)])
def test_more_expert_workers_give_the_in_process_answer(moe, workers, precision, cache):
    expected = alone(LLM(moe, precision, quantize_kv=cache))
    flags = ["--quantize", precision, "--kv-cache-tokens", 576, *(["--quantize-kv", cache] if cache else [])]
    with Server(moe, "--expert-workers", workers, *flags) as server:
        server.ready()
        assert sum(worker["service"] == "experts" for worker in server.status()["workers"]) == workers
        assert server.answers(PROMPTS, OPTIONS) == expected
