"""How a user asks for text to be generated, on every interface."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from expertmesh.core.errors import RequestError

MOST_LOGPROBS = 20
MOST_STOP_STRINGS = 32
LONGEST_STOP_STRING = 256


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    """The most tokens to generate. None allows as many as the context holds."""
    temperature: float = 1.0
    """0 always takes the most likely token."""
    top_k: int = 0
    """Draw from this many of the most likely tokens. 0 and -1 allow all."""
    top_p: float = 1.0
    """Draw from the fewest tokens whose probabilities reach this."""
    seed: int | None = None
    """The same seed and request always give the same text."""
    stop: str | Sequence[str] = ()
    """End before the first of these strings."""
    logprobs: int | None = None
    """Report each token's log probability, and this many of the most likely alternatives."""
    echo: bool = False
    """Start the text with the prompt and, with `logprobs`, score the prompt's tokens too."""
    ignore_eos: bool = False
    """Go on past the model's end-of-text tokens."""

    def __post_init__(self) -> None:
        self._check("max_tokens", Integral, 0, 2**63 - 1, optional=True)
        self._check("temperature", Real, 0, 100)
        self._check("top_k", Integral, -1, 2**63 - 1)
        self._check("top_p", Real, 0, 1)
        self._check("seed", Integral, -(2**63), 2**64 - 1, optional=True)
        self._check("logprobs", Integral, 0, MOST_LOGPROBS, optional=True)
        stops = self.stop_strings
        if len(stops) > MOST_STOP_STRINGS:
            raise RequestError(f"stop has {len(stops)} strings; the most allowed is {MOST_STOP_STRINGS}")
        if not all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP_STRING for stop in stops):
            raise RequestError(f"each stop string must have 1 to {LONGEST_STOP_STRING} characters")

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop or ()

    def _check(self, name: str, kind: type, low: int, high: int, optional: bool = False) -> None:
        value = getattr(self, name)
        if not ((value is None and optional) or (isinstance(value, kind) and low <= value <= high)):  # type: ignore[operator]
            noun = "an integer" if kind is Integral else "a number"
            raise RequestError(f"{name} must be {noun} from {low} to {high}, not {value!r}")
