"""What the services say to each other about requests. They deal in tokens, never in text."""

from typing import Literal, TypeAlias

from msgspec import Struct

FinishReason: TypeAlias = Literal["stop", "length"]


class DrawRule(Struct, frozen=True, array_like=True):
    """How a request's tokens are drawn. The randomness is a function of (seed, choice, position)."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    choice: int = 0
    logprobs: int | None = None
    keep_logits: bool = False


class Request(Struct, frozen=True):
    id: int
    prompt: list[int]
    max_tokens: int
    rule: DrawRule = DrawRule()
    end_ids: frozenset[int] = frozenset()
    score_prompt: bool = False
    salt: bytes = b""  # requests share cached prefixes only if this is equal


class Draw(Struct, frozen=True, array_like=True):
    """Asks for the token at `position`, or for the score of the one that is known to be there."""

    rule: DrawRule
    position: int
    known: int | None = None


class Sample(Struct, frozen=True, array_like=True):
    token: int  # negative if the logits were not finite
    logprob: float = 0.0
    alternatives: list[tuple[int, float]] = []
    logits: bytes = b""  # float32, if the rule keeps them


class Output(Struct, array_like=True):
    """What one step gave one request."""

    request: int
    prompt_scores: list[Sample] = []
    samples: list[Sample] = []
    cached_tokens: int = 0
    finish_reason: FinishReason | None = None
    error: str | None = None

    @property
    def is_last(self) -> bool:
        return bool(self.finish_reason or self.error)
