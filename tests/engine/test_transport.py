"""The expert call's contract, over each transport. Workers run on threads, but share only segments."""

import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from expertmesh._native import Format
from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.errors import WorkerError
from expertmesh.core.host import core_budget
from expertmesh.core.placement import Placement
from expertmesh.experts.worker import ExpertWorker
from expertmesh.models.cache import packed_model
from expertmesh.models.checkpoint import Checkpoint
from expertmesh.transport.experts import RemoteExperts, expert_server
from expertmesh.transport.local import LocalExperts

TOKENS = 80
# Expert 3 has a replica, and the layers are placed differently.
PLACEMENT = Placement(epoch=5, held=[{0: [0, 1, 2, 3], 1: [3]}, {0: [3, 4, 5, 6], 1: list(range(7))}])


class Cluster:
    def __init__(self, moe, folder):
        self.ops = CpuOps(core_budget())
        self.model = packed_model(Checkpoint(moe), None, self.ops.quantize)
        self.addresses = [folder / f"experts-{index}" for index in range(2)]
        self.before_compute = lambda ops: None
        for held, address in zip(PLACEMENT.held, self.addresses, strict=True):
            self._start(held, address)

    def _start(self, held, address):
        ops, cluster = CpuOps(core_budget()), self

        class Delayable(ExpertWorker):
            def compute(self, *arguments):
                cluster.before_compute(ops)
                super().compute(*arguments)

        server = expert_server(
            Delayable(self.model, ops, held), ops, self.model.spec, TOKENS, PLACEMENT.epoch, address
        )
        threading.Thread(target=server.run, daemon=True).start()

    def remote(self, placement=PLACEMENT, timeout=20.0):
        return RemoteExperts(
            self.ops, self.model.spec, TOKENS, placement, self.addresses, timeout, in_flight=2
        )

    def local(self):
        return LocalExperts(ExpertWorker(self.model, self.ops), self.ops, TOKENS, self.model.spec.width)

    def expected(self, call):
        return sum(self.local().submit(*call)())


@pytest.fixture
def cluster(moe, tmp_path_factory):
    return Cluster(moe, tmp_path_factory.mktemp("s"))


def call(layer, tokens, seed):
    rng = np.random.default_rng(seed)
    experts = rng.random((tokens, 7)).argsort()[:, :3].astype(np.int32)
    return layer, rng.standard_normal((tokens, 108), np.float32), experts, rng.random((tokens, 3), np.float32)


@pytest.mark.parametrize("transport", ["local", "remote"])
def test_several_clients_have_several_calls_in_flight(cluster, transport):
    clients = [getattr(cluster, transport)() for _ in range(2)]
    for round in range(3):  # after the first, small calls are replayed natively
        calls = [call(layer, tokens, seed=round) for layer in range(2) for tokens in (2, TOKENS)]
        waits = [clients[index % 2].submit(*one) for index, one in enumerate(calls)]
        for one, wait in reversed(list(zip(calls, waits, strict=True))):
            assert_array_equal(sum(wait()), cluster.expected(one))


def test_a_call_from_another_epoch_is_refused(cluster):
    with pytest.raises(WorkerError, match="experts-0 serves another placement"):
        cluster.remote(Placement(4, PLACEMENT.held)).submit(*call(0, 1, seed=0))()


def test_a_failed_call_does_not_end_the_worker(cluster):
    wrong = Placement(PLACEMENT.epoch, PLACEMENT.held[::-1])
    with pytest.raises(WorkerError, match="experts-0 failed"):
        cluster.remote(wrong).submit(*call(0, 9, seed=0))()
    assert_array_equal(
        sum(cluster.remote().submit(*call(0, 9, seed=0))()), cluster.expected(call(0, 9, seed=0))
    )


def test_a_hung_worker_is_given_up_on_and_its_late_reply_is_dropped(cluster):
    client, resume = cluster.remote(timeout=0.5), threading.Event()
    cluster.before_compute = lambda ops: resume.wait()
    with pytest.raises(WorkerError, match="experts-0 stopped responding"):
        client.submit(*call(0, 3, seed=0))()
    wait = client.submit(*call(1, 9, seed=1))
    resume.set()
    assert_array_equal(sum(wait()), cluster.expected(call(1, 9, seed=1)))


def test_a_slow_worker_that_is_making_progress_is_waited_for(cluster):
    def work_for_long(ops):
        for _ in range(15):
            ops.quantize(np.ones((1024, 64), np.float32), Format.q4)
            time.sleep(0.1)

    client = cluster.remote(timeout=0.6)
    cluster.before_compute = work_for_long
    assert_array_equal(sum(client.submit(*call(0, 3, seed=0))()), cluster.expected(call(0, 3, seed=0)))
