"""Clients that leave, workers that fail, and every way of stopping."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import openai
import psutil
import pytest

from expertmesh import LLM
from expertmesh.v1 import inference_pb2 as messages
from tests.support.server import Server, is_alive, wait_until
from tests.support.workload import OPTIONS, PROMPTS, alone

ENDLESS = {"max_tokens": 90_000, "temperature": 0}


class Traces:
    """What a server has on the host."""

    def __init__(self, server):
        self._shared_memory = set(Path("/dev/shm").iterdir())
        self._server = server
        self._processes = set()

    def look(self):
        self._processes |= set(self._server.family())
        for process in self._processes:
            with suppress(psutil.Error):
                if process.name() == "sh":
                    self.folder = Path(process.cmdline()[-1])
        return len(self._processes)

    def check_gone(self):
        wait_until(lambda: not any(map(is_alive, self._processes)), seconds=8)
        assert not self.folder.exists()
        assert set(Path("/dev/shm").iterdir()) == self._shared_memory


def goes_idle(process):
    def idle():
        before = sum(process.cpu_times()[:2])
        time.sleep(0.3)
        return sum(process.cpu_times()[:2]) - before < 0.03

    return wait_until(idle, seconds=2)


def test_a_dense_server_from_start_to_sigterm(dense, tmp_path, monkeypatch):
    expected = alone(LLM(dense))
    (tmp_path / "uvloop.py").write_text("raise SystemExit('a worker ran code from the current directory')")
    monkeypatch.chdir(tmp_path)
    with Server(dense, "--max-requests", 6, "--client-timeout", 3) as server:
        traces = Traces(server)
        server.ready()
        traces.look()
        assert "experts" not in [worker["service"] for worker in server.status()["workers"]]
        assert server.answers(PROMPTS, OPTIONS) == expected

        # Work stops when its client leaves: in decode, in prefill, without a stream, and over gRPC.
        attention = server.worker("attention-0")
        with server.complete("a", stream=True, **ENDLESS) as stream:
            next(stream)
        assert goes_idle(attention)
        with pytest.raises(openai.APITimeoutError):
            server.complete([5] * 90_000, max_tokens=1, timeout=0.7)
        assert goes_idle(attention)
        call = server.generate(messages.GenerateRequest(text="a", params=ENDLESS | {"ignore_eos": True}))
        next(call)
        call.cancel()
        assert goes_idle(attention)

        # A full queue refuses at once, and takes requests again when it has room.
        with (
            server.complete(["a"] * 6, stream=True, **ENDLESS),
            pytest.raises(openai.RateLimitError) as refusal,
        ):
            server.complete("a")
        assert refusal.value.response.headers["Retry-After"] == "1"
        assert goes_idle(attention)

        # So does one whose slots are held by a client that has stopped reading.
        with server.complete(["a"] * 6, stream=True, logprobs=20, **ENDLESS):
            wait_until(lambda: refusal_of(server) is None, seconds=60)
            assert goes_idle(attention)

        # Serving goes on without the orchestrator, and a new one adopts the workers.
        orchestrator = server.worker("orchestrator-0")
        orchestrator.kill()
        assert server.answers(PROMPTS, OPTIONS) == expected
        wait_until(lambda: server.status()["workers"][-1]["pid"] != orchestrator.pid, seconds=30)
        assert server.worker("attention-0") == attention
        traces.look()

        # SIGTERM lets running requests finish, and refuses new ones.
        stream = server.complete("a", stream=True, max_tokens=50)
        with server.complete("a", stream=True, **ENDLESS):
            os.killpg(server.process.pid, signal.SIGTERM)
            wait_until(lambda: refusal_of(server) == (503, "the server is shutting down"))
            assert server.process.poll() is None
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log
    traces.check_gone()


def refusal_of(server):
    try:
        server.complete("a", max_tokens=1)
    except openai.APIStatusError as error:
        return error.status_code, error.body["message"]
    return None


@pytest.mark.parametrize("moment", ["starting", "decoding"])
@pytest.mark.parametrize("how", ["ctrl-c", "sigkill"])
def test_nothing_is_left_after(dense, how, moment):
    with Server(dense) as server:
        traces = Traces(server)
        if moment == "starting":
            wait_until(
                lambda: traces.look() and any(one.name() == "raylet" for one in server.family()), seconds=60
            )
            time.sleep(1)
        else:
            stream = server.ready().complete("a", stream=True, **ENDLESS)
            next(stream)
        assert traces.look() > 4
        if how == "ctrl-c":
            os.killpg(server.process.pid, signal.SIGINT)
            assert server.process.wait(20) == 130
            assert "Traceback" not in server.log
        else:
            server.process.kill()
        traces.check_gone()


@pytest.mark.parametrize(
    ("victim", "fate", "complaint"),
    [
        ("experts-0", signal.SIGKILL, "experts-0 died"),
        ("attention-0", signal.SIGSTOP, "attention-0 stopped responding"),
        ("sampling-0", signal.SIGSTOP, "sampling-0 stopped responding"),
    ],
)
def test_a_lost_worker_ends_streams_with_an_error_and_the_server_with_its_name(moe, victim, fate, complaint):
    with Server(moe, "--worker-timeout", 2, "--max-sequences", 1) as server:
        traces = Traces(server)
        worker = server.ready().worker(victim)
        traces.look()
        stream = server.complete(["a"] * 200, stream=True, max_tokens=1000)
        next(stream)
        worker.send_signal(fate)
        with pytest.raises(openai.APIError, match=f"{complaint}|the attention service has gone"):
            list(stream)
        assert server.process.wait(30) == 1
        assert server.log.splitlines()[-1] == f"expertmesh: {complaint}"
    traces.check_gone()
