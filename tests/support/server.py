"""`expertmesh serve` as a user runs it."""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import grpc
import openai
import psutil

from expertmesh.v1 import inference_pb2 as messages
from expertmesh.v1.inference_pb2_grpc import InferenceStub

EXPERTMESH = str(Path(sys.executable).with_name("expertmesh"))


def run_cli(*arguments, **options):
    command = [EXPERTMESH, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False, **options)


def wait_until(condition, seconds=15):
    give_up = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < give_up, f"{condition} did not hold within {seconds} s"
        time.sleep(0.05)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Server:
    def __init__(self, model, *arguments, key=None):
        self.model, self.key = str(model), key
        self._log = tempfile.NamedTemporaryFile("a")  # noqa: SIM115
        command = [EXPERTMESH, "serve", self.model, "--port", "0", "--grpc-port", "0", *map(str, arguments)]
        command += ["--api-key", key] if key else []
        self.process = psutil.Popen(command, stdout=self._log, stderr=self._log, start_new_session=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def ready(self):
        wait_until(lambda: "curl" in self.log or self.process.poll() is not None, seconds=240)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"HTTP +(\S+)/v1", self.log)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0)
        self.channel = grpc.insecure_channel(re.search(r"gRPC +(\S+)", self.log)[1])
        return self

    def status(self):
        return json.loads(
            run_cli("status", "--json", "--url", self.url, "--api-key", self.key or "none").stdout
        )

    def worker(self, name):
        return psutil.Process(next(one["pid"] for one in self.status()["workers"] if one["id"] == name))

    def family(self):
        return [self.process, *self.process.children(recursive=True)]

    def complete(self, prompt, ignore_eos=True, top_k=None, **options):
        extra = {"ignore_eos": ignore_eos, "top_k": top_k}
        return self.client.completions.create(model=self.model, prompt=prompt, extra_body=extra, **options)

    def generate(self, request, key=None):
        return InferenceStub(self.channel).Generate(
            request, metadata=[("authorization", f"Bearer {key or self.key}")]
        )

    def answers(self, prompts, options):
        """Sends the prompts at once over gRPC, and returns what `workload.answer` would."""
        streams = [
            self.generate(messages.GenerateRequest(tokens={"ids": prompt}, params=params))
            for prompt, params in zip(prompts, options, strict=True)
        ]
        return [_answer(list(stream)) for stream in streams]


def _answer(parts):
    scores = [
        (
            score.logprob if score.HasField("logprob") else None,
            [(one.token, one.logprob) for one in score.alternatives],
        )
        for part in parts
        for score in part.logprobs
    ]
    return [token for part in parts for token in part.token_ids], scores
