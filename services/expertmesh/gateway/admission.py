"""The one validator behind HTTP, gRPC and Python: a prompt and its parameters in, a generation out."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

from expertmesh.core.errors import RequestError
from expertmesh.core.messages import DrawRule, Request
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.generation import Generation
from expertmesh.gateway.tokenizer import Message, Tokenizer
from expertmesh.models.store import PackedModel

COLDEST = 1e-5  # a lower temperature is greedy


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]


Prompt: TypeAlias = str | Sequence[int] | Chat


class Admission:
    def __init__(self, model: PackedModel, context: int) -> None:
        self.tokenizer = Tokenizer(model.folder)
        self.context = context
        self._vocabulary = model.spec.vocabulary
        self._end_ids = frozenset(model.manifest.end_ids) | self.tokenizer.end_ids
        self._ids = itertools.count()

    def admit(self, prompt: Prompt, params: SamplingParams, salt: bytes = b"") -> Generation:
        text = self.tokenizer.render_chat(prompt.messages) if isinstance(prompt, Chat) else prompt
        if isinstance(text, str):
            tokens = self._encode(text, add_special_tokens=not isinstance(prompt, Chat))
        else:
            tokens = self._check_ids(text)
        if not tokens:
            raise RequestError("the prompt is empty")
        room = self.context - len(tokens)
        max_tokens = max(room, 1) if params.max_tokens is None else int(params.max_tokens)
        if max_tokens > room:
            parts = f"{len(tokens)} in the prompt and {max_tokens} for the reply"
            raise self._too_long(f"{len(tokens) + max_tokens} tokens: {parts}")
        request = Request(
            id=next(self._ids),
            prompt=tokens,
            max_tokens=max_tokens,
            rule=self._rule(params),
            end_ids=frozenset() if params.ignore_eos else self._end_ids,
            score_prompt=bool(params.echo) and params.logprobs is not None,
            salt=salt,
        )
        echoed = ""
        if params.echo:
            echoed = (
                text if isinstance(text, str) else self.tokenizer.decode(tokens, keep_special_tokens=True)
            )
        return Generation(request, params, self.tokenizer, echoed)

    def _rule(self, params: SamplingParams) -> DrawRule:
        return DrawRule(
            temperature=float(params.temperature) if params.temperature >= COLDEST else 0.0,
            top_k=int(params.top_k) if 0 < params.top_k < self._vocabulary else 0,
            top_p=float(params.top_p),
            seed=secrets.randbits(64) if params.seed is None else int(params.seed) % 2**64,
            logprobs=None if params.logprobs is None else int(params.logprobs),
        )

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.context and len(text) > self.context * self.tokenizer.longest_token:
            raise self._too_long(f"at least {len(text) // self.tokenizer.longest_token} tokens")
        return self._check_range(self.tokenizer.encode(text, add_special_tokens) if text else [])

    def _check_ids(self, tokens: Sequence[int]) -> list[int]:
        if len(tokens) > self.context:
            raise self._too_long(f"{len(tokens)} tokens")
        if not all(isinstance(token, Integral) for token in tokens):
            raise RequestError("a prompt must be a string or a list of token ids")
        return self._check_range([int(token) for token in tokens])

    def _check_range(self, tokens: list[int]) -> list[int]:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self._vocabulary:
                raise RequestError(f"token id {token} is outside the vocabulary of {self._vocabulary}")
        return tokens

    def _too_long(self, needed: str) -> RequestError:
        return RequestError(
            f"this model's maximum context length is {self.context} tokens, but the request needs {needed}"
        )
