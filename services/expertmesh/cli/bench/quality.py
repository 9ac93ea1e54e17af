"""How close one model's predictions are to another's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Logits: TypeAlias = Callable[[list[int]], NDArray[np.float32]]  # tokens -> [tokens, vocabulary]


@dataclass(frozen=True)
class Quality:
    perplexity: float
    reference_perplexity: float
    mean_kl: float
    same_top_token: float


def compare(model: Logits, reference: Logits, windows: list[list[int]]) -> Quality:
    """Scores the second half of each window, where every token has some context."""
    measures = []
    for window in windows:
        half = len(window) // 2
        ours, theirs = (_log_softmax(logits(window)[half:-1]) for logits in (model, reference))
        following = (np.arange(len(ours)), window[half + 1 :])
        kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
        measures.append(
            [ours[following], theirs[following], kl, ours.argmax(axis=1) == theirs.argmax(axis=1)]
        )
    logprob, reference_logprob, mean_kl, same = np.mean(measures, axis=(0, 2)).tolist()
    return Quality(float(np.exp(-logprob)), float(np.exp(-reference_logprob)), mean_kl, same)


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted
