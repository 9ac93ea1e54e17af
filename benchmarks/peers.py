"""Runs a llama.cpp-style engine with its own benchmark tools, from a folder of binaries."""

import json
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from expertmesh.cli.bench.speed import Case


@dataclass(frozen=True)
class Peer:
    name: str
    folder: Path
    bench_flags: str  # for llama-bench
    batched_flags: str  # for llama-batched-bench

    def tokens_per_second(self, weights: Path, case: Case, threads: int) -> float:
        """Decode speed if the case generates, and otherwise prefill speed."""
        common = ["-m", str(weights.resolve()), "-t", str(threads)]
        return self._batched(common, case) if case.streams > 1 else self._single(common, case)

    def _single(self, common: list[str], case: Case) -> float:
        usage = self._run("llama-bench", ["--help"], check=False)
        if not case.generate:
            test = f"-p {case.prompt} -n 0"
        elif "--n-depth" in usage:
            test = f"-p 0 -n {case.generate} -d {case.prompt}"
        else:
            test = f"-p 0 -n 0 -gp {case.prompt},{case.generate}"
        output = self._run("llama-bench", common + shlex.split(f"{test} -r 1 -o json {self.bench_flags}"))
        (result,) = json.loads(output[output.index("[\n") :])
        return result["avg_ts"]

    def _batched(self, common: list[str], case: Case) -> float:
        context = case.streams * (case.prompt + case.generate + 256)
        test = (
            f"-c {context} -npp {case.prompt} -ntg {case.generate} -npl {case.streams} {self.batched_flags}"
        )
        output = self._run("llama-batched-bench", common + shlex.split(test), with_log=True)
        table = [
            [cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.startswith("|")
        ]
        return float(table[-1][table[0].index("S_TG t/s")])

    def _run(self, tool: str, arguments: list[str], check: bool = True, with_log: bool = False) -> str:
        log = subprocess.STDOUT if with_log else subprocess.DEVNULL
        command = [self.folder.resolve() / tool, *arguments]
        with tempfile.TemporaryDirectory() as folder:  # the tools leave logs where they run
            return subprocess.run(
                command, cwd=folder, stdout=subprocess.PIPE, stderr=log, errors="replace", check=check
            ).stdout
