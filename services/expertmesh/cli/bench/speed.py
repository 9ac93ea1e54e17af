"""Timing one case."""

import random
import time
from dataclasses import astuple, dataclass
from itertools import cycle, islice
from statistics import median

import numpy as np

from expertmesh.cli.bench.targets import Target


@dataclass(frozen=True)
class Case:
    prompt: int
    streams: int
    generate: int


@dataclass(frozen=True)
class Speed:
    prefill_tokens_per_s: float
    first_token_ms: float
    decode_tokens_per_s: float | None = None
    gap_p50_ms: float | None = None
    gap_p99_ms: float | None = None


def measure(target: Target, case: Case, text: list[int]) -> Speed:
    """Prefill lasts until every stream has a token. Decode is timed from then until the first ends."""
    prompts = [cold_prompt(text, case.prompt) for _ in range(case.streams)]
    # Early streams decode while later ones prefill, so each needs some tokens to spare.
    spare = (case.streams - 1) * (1 + case.prompt // 128) if case.generate else 0
    start = time.perf_counter()
    arrivals = [np.array(times) for times in target.run(prompts, 1 + case.generate + spare)]
    begun, ended = max(times[0] for times in arrivals), min(times[-1] for times in arrivals)
    prefill = case.streams * case.prompt / (begun - start)
    first_token = 1000 * median(times[0] - start for times in arrivals)
    if ended <= begun:
        return Speed(float(prefill), float(first_token))
    gaps = [np.diff(times[(times >= begun) & (times <= ended)]) for times in arrivals]
    decode = sum(len(one) / one.sum() for one in gaps if len(one))
    p50, p99 = 1000 * np.percentile(np.concatenate(gaps), [50, 99])
    return Speed(*map(float, (prefill, first_token, decode, p50, p99)))


def median_speed(runs: list[Speed]) -> Speed:
    columns = zip(*map(astuple, runs), strict=True)
    return Speed(*(median(column) for column in columns if None not in column))


def cold_prompt(text: list[int], length: int) -> list[int]:
    """A run of the text, behind two of its tokens at random so that no cached prefix matches."""
    start = random.randrange(len(text))
    return [*random.choices(text, k=2), *islice(cycle(text), start, start + length)][:length]
