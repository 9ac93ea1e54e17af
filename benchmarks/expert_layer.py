"""Times one layer of routed experts, with random weights of real shapes, in turns with kt-kernel.

python benchmarks/expert_layer.py --peer-python VENV/bin/python
"""

import argparse
import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from layer_timing import SHAPES, Shape, time_layer

from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.host import core_budget
from expertmesh.core.ops import PackedMatrix
from expertmesh.models.packing import pack_matrix

PEER_METHODS = {"q4": ["RAWINT4", "Q4_K"], "q8": ["Q8_0"], "bf16": ["BF16"]}  # by our format


def ours(shape: Shape, format: str, sizes: list[int]) -> list[float]:
    ops, random = CpuOps(core_budget()), np.random.default_rng(0)

    def copies(rows: int, columns: int) -> list[PackedMatrix]:
        weights = random.standard_normal((rows, columns), np.float32) / np.float32(columns**0.5)
        data = pack_matrix(weights, format, ops.quantize).view(np.uint8)
        bank = ops.empty((shape.stored, len(data)), np.uint8)
        bank[:] = data
        return [PackedMatrix(copy, format, rows, columns) for copy in bank]

    gate_ups, downs = copies(2 * shape.inner, shape.width), copies(shape.width, shape.inner)
    bank = ops.expert_bank(list(zip(gate_ups, downs, strict=True)))

    def prepare(hidden, experts, weights):
        experts, out = experts.astype(np.int32), np.zeros_like(hidden)
        partial = ops.empty(hidden.shape, np.float64)
        partial[:] = 0

        def call():
            ops.mix_experts(bank, hidden, experts, weights, partial)
            ops.add_partials([partial], 1.0, out)

        return call

    with ops.pinned():
        return [time_layer(shape, tokens, prepare) for tokens in sizes]


def theirs(python: str, name: str, method: str, threads: int, sizes: list[int]) -> list[float] | None:
    """In a process of its own, as its threads spin. None if it refuses this shape."""
    script = Path(__file__).with_name("kt_layer.py")
    done = subprocess.run(
        [python, script, name, method, *map(str, (threads, *sizes))], capture_output=True, text=True
    )
    if "must be divisible" in done.stderr:
        return None
    if done.returncode:
        sys.exit(f"the peer failed on {name} with {method}:\n{done.stderr}")
    return json.loads(re.search(r"^milliseconds (.*)$", done.stdout, re.MULTILINE)[1])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer-python", required=True, help="an interpreter that can import kt_kernel")
    parser.add_argument("--shapes", default="", help="a regular expression that picks shapes by name")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    cores = len(core_budget())
    print("| Shape | Format |", " | ".join(f"Batch of {tokens}" for tokens in options.tokens), "|")
    print("| --- | --- |" + " ---: |" * len(options.tokens))
    for name in filter(re.compile(options.shapes).search, SHAPES):
        for format, methods in PEER_METHODS.items():
            own, peer = [], defaultdict(list)
            for _ in range(options.rounds):
                own.append(ours(SHAPES[name], format, options.tokens))
                for method in methods:
                    for threads in {cores, max(1, cores - 1)}:  # it keeps one more thread busy
                        if times := theirs(options.peer_python, name, method, threads, options.tokens):
                            peer[method, threads].append(times)
            cells = []
            for column, mine in enumerate(np.median(own, axis=0)):
                best = min((median(run[column] for run in runs) for runs in peer.values()), default=None)
                cells.append(
                    f"{mine:.2f} / " + (f"{best:.2f} ({best / mine:.1f}x)" if best else "cannot run")
                )
            print(f"| {name} | `{format}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
