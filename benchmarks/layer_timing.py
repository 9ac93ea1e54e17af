"""The shapes and the timing loop of the expert-layer benchmark. The peer's interpreter imports this too."""

import time
from statistics import median
from typing import NamedTuple

import numpy as np


class Shape(NamedTuple):
    width: int
    inner: int
    experts: int
    chosen: int
    layers: int = 1  # to take turns, where one would fit in the CPU's cache

    @property
    def stored(self) -> int:
        return self.layers * self.experts


SHAPES = {
    "Granite 1B-A400M": Shape(1024, 512, 32, 8, layers=8),
    "Qwen3-30B-A3B": Shape(2048, 768, 128, 8),
    "DeepSeek-V2-Lite": Shape(2048, 1408, 64, 6),
    "Mixtral-8x7B": Shape(4096, 14336, 8, 2),
}
SECONDS = 0.25


def time_layer(shape: Shape, tokens: int, prepare) -> float:
    """The median milliseconds of the calls that prepare(hidden, experts, weights) returns."""
    random = np.random.default_rng(tokens)
    hidden = random.standard_normal((tokens, shape.width), np.float32)
    weights = np.full((tokens, shape.chosen), 1 / shape.chosen, np.float32)
    times = []
    while sum(times[1:]) < SECONDS:  # the first call warms up
        order = random.random((tokens, shape.experts)).argsort(axis=1)
        layer = len(times) % shape.layers
        call = prepare(hidden, order[:, : shape.chosen] + layer * shape.experts, weights)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return 1000 * median(times[1:])
