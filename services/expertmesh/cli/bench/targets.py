"""What a benchmark runs against: a model in this process, or a server."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

import msgspec
import psutil

from expertmesh.cli.client import Client
from expertmesh.core.errors import WorkerError
from expertmesh.core.params import SamplingParams
from expertmesh.llm import LLM


class Target(Protocol):
    def tokenize(self, text: str) -> list[int]: ...

    def run(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        """Sends the prompts together. Returns when each reply's tokens arrived, by `time.perf_counter`."""

    def memory(self) -> int | None:
        """The proportional set size of all its processes, if they are on this host."""


class LocalTarget:
    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def tokenize(self, text: str) -> list[int]:
        return self._llm.tokenizer.encode(text)

    def run(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        arrivals: list[list[float]] = [[] for _ in prompts]
        params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
        for index, _ in self._llm.stream_batch(prompts, params):
            arrivals[index].append(time.perf_counter())
        return arrivals

    def memory(self) -> int | None:
        return _memory_of([psutil.Process()])


class ServerTarget:
    def __init__(self, client: Client) -> None:
        self._client = client

    def tokenize(self, text: str) -> list[int]:
        with self._client.open("/tokenize", {"prompt": text}) as response:
            tokens: list[int] = msgspec.json.decode(response.read())["tokens"]
        return tokens

    def run(self, prompts: list[list[int]], tokens: int) -> list[list[float]]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: self._stream(prompt, tokens), prompts))

    def memory(self) -> int | None:
        try:
            worker = psutil.Process(self._client.status().workers[0].pid)
            raylet = worker.parent()
            if raylet is None or raylet.name() != "raylet" or (serve := raylet.parent()) is None:
                return None
            return _memory_of([serve, *serve.children(recursive=True)])
        except psutil.Error:
            return None

    def _stream(self, prompt: list[int], tokens: int) -> list[float]:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True, "stream": True}
        with self._client.open("/v1/completions", body) as response:
            events = [(time.perf_counter(), line) for line in response if line.startswith(b"data:")]
        if len(events) != tokens + 1 or b"[DONE]" not in events[-1][1]:
            raise WorkerError(f"a stream ended after {len(events)} events, short of its {tokens} tokens")
        return [arrival for arrival, _ in events[:-1]]


def _memory_of(processes: list[psutil.Process]) -> int:
    return sum(process.memory_full_info().pss for process in processes)
