"""Times expertmesh through HTTP beside its peers, in turns, and prints the table of docs/performance.md."""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from statistics import median
from typing import NamedTuple

from peers import Peer

from expertmesh.cli.bench.commands import WARM_UP, sample_text
from expertmesh.cli.bench.speed import Case, measure
from expertmesh.cli.bench.targets import ServerTarget
from expertmesh.cli.client import Client
from expertmesh.core.host import core_budget

MOE, DENSE = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


class Setup(NamedTuple):
    model: str
    flags: tuple[str, ...]
    peer_weights: str


class Row(NamedTuple):
    name: str
    setup: Setup
    case: Case
    ceiling: int | None = None  # tokens a second that the bandwidth and arithmetic of two Zen 3 cores allow
    target: float = 1.0  # times the fastest peer


INT4 = Setup(MOE, ("--quantize", "int4"), "moe-q4_k_m.gguf")
INT8 = Setup(MOE, ("--quantize", "int8"), "moe-q8_0.gguf")
BF16 = Setup(MOE, (), "moe-bf16.gguf")
DENSE_INT8 = Setup(DENSE, ("--quantize", "int8"), "dense-q8_0.gguf")
PROMPT, ONE_STREAM, STREAMS = Case(512, 1, 0), Case(1, 1, 128), Case(128, 16, 32)
ROWS = [
    Row("4-bit, prompt of 512", INT4, PROMPT, 790, 2.0),
    Row("4-bit, prompt of 4096", INT4, Case(4096, 1, 0), 470, 2.0),
    Row("4-bit, decode, one stream", INT4, ONE_STREAM, 126, 1.5),
    Row("4-bit, decode, 16 streams", INT4, STREAMS, 640, 2.5),
    Row("4-bit, decode at 4096", INT4, Case(4096, 1, 32), 72, 3.0),
    Row("8-bit, prompt of 512", INT8, PROMPT, 490, 1.5),
    Row("8-bit, decode, one stream", INT8, ONE_STREAM, 75, 1.3),
    Row("8-bit, decode, 16 streams", INT8, STREAMS, 390, 2.0),
    Row("bf16, prompt of 512", BF16, PROMPT, 260, 1.5),
    Row("bf16, decode, one stream", BF16, ONE_STREAM, 40, 1.15),
    Row("Dense 8-bit, prompt of 512", DENSE_INT8, PROMPT, 1600, 1.5),
    Row("Dense 8-bit, decode, one stream", DENSE_INT8, ONE_STREAM, 238, 1.3),
]
SWEEP = [
    Row(f"{precision}, {name}", setup, case)
    for precision, setup in {"4-bit": INT4, "8-bit": INT8, "bf16": BF16}.items()
    for name, case in [
        *((f"prompt of {length}", Case(length, 1, 0)) for length in (1, 2, 4, 16, 64, 256, 1024)),
        *((f"long prompt of {length}", Case(length, 1, 0)) for length in (8192, 16384) if setup is INT4),
        *((f"{streams} streams", Case(16, streams, 16)) for streams in (2, 4, 8, 32, 64)),
    ]
]


@contextmanager
def serving(setup: Setup) -> Iterator[ServerTarget]:
    command = [Path(sys.executable).with_name("expertmesh"), "serve", setup.model, *setup.flags]
    with subprocess.Popen(
        [*command, "--port=0", "--grpc-port=0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(found[0] for line in server.stdout if (found := re.search(r"http://\S+", line)))
            yield ServerTarget(Client(url, None))
        finally:
            server.terminate()
            server.communicate()


def run_round(
    rows: list[Row], peers: list[Peer], weights: Path, text: str
) -> Iterator[tuple[str, str, float]]:
    """The server is down while a peer runs, so that neither takes cores from the other."""
    for setup, group in groupby(rows, key=lambda row: row.setup):
        same = list(group)
        with serving(setup) as target:
            tokens = target.tokenize(text)
            measure(target, WARM_UP, tokens)
            for row in same:
                speed = measure(target, row.case, tokens)
                rate = speed.decode_tokens_per_s if row.case.generate else speed.prefill_tokens_per_s
                yield row.name, "expertmesh", rate
        for row in same:
            for peer in peers:
                rate = peer.tokens_per_second(weights / setup.peer_weights, row.case, len(core_budget()))
                yield row.name, peer.name, rate


def print_table(rows: list[Row], runs: dict[str, dict[str, list[float]]], peers: list[str]) -> None:
    print("| Case |", " | ".join(peers), "| expertmesh | Ratio | Target | Share of ceiling |")
    print("| --- |" + " ---: |" * (len(peers) + 4))
    for row in rows:
        theirs = [median(runs[row.name][peer]) for peer in peers]
        ours = median(runs[row.name]["expertmesh"])
        cells = [
            *(f"{rate:.1f}" for rate in (*theirs, ours)),
            f"{ours / max(theirs):.2f}",
            f"{row.target:.2f}",
        ]
        print(f"| {row.name} |", " | ".join(cells), f"| {ours / row.ceiling:.0%} |" if row.ceiling else "| |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--peer",
        nargs=4,
        action="append",
        required=True,
        metavar=("NAME", "FOLDER", "BENCH_FLAGS", "BATCHED_FLAGS"),
        help="a folder with llama-bench and llama-batched-bench, and the flags that make each fastest",
    )
    names = ", ".join(sorted({row.setup.peer_weights for row in ROWS}))
    parser.add_argument("--weights", type=Path, required=True, help=f"a folder with {names}")
    parser.add_argument("--text", type=Path, help="where expertmesh's prompts come from")
    parser.add_argument("--sweep", action="store_true", help="other lengths and numbers of streams")
    parser.add_argument("--rows", default="", help="a regular expression that picks rows by name")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--json", type=Path, help="write every measurement here")
    options = parser.parse_args()

    peers = [Peer(name, Path(folder), *flags) for name, folder, *flags in options.peer]
    rows = [row for row in (SWEEP if options.sweep else ROWS) if re.search(options.rows, row.name)]
    runs = defaultdict(lambda: defaultdict(list))
    for _ in range(options.rounds):
        for row, engine, rate in run_round(rows, peers, options.weights, sample_text(options.text)):
            runs[row][engine].append(rate)
            print(f"{row}: {engine} {rate:.1f}", file=sys.stderr)
    if options.json:
        options.json.write_text(json.dumps(runs, indent=2))
    print_table(rows, runs, [peer.name for peer in peers])


if __name__ == "__main__":
    main()
