"""Replies in OpenAI's two shapes, whole and in chunks."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias

from expertmesh.gateway.generation import Completion, TokenScore
from expertmesh.gateway.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]


class Format(ABC):
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, model: str, tokenizer: Tokenizer, logprobs: bool) -> None:
        self._header = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._tokenizer = tokenizer
        self._with_logprobs = logprobs

    def whole(self, replies: Sequence[Completion]) -> Json:
        choices = [
            self._choice(index, reply) | self._content(reply.text) for index, reply in enumerate(replies)
        ]
        return {**self._header, "object": self.WHOLE, "choices": choices, "usage": _usage(replies)}

    def chunk(self, index: int, part: Completion) -> Json:
        return {
            **self._header,
            "object": self.CHUNK,
            "choices": [self._choice(index, part) | self._delta(part.text)],
        }

    def usage_chunk(self, replies: Sequence[Completion]) -> Json:
        return {**self._header, "object": self.CHUNK, "choices": [], "usage": _usage(replies)}

    def _choice(self, index: int, part: Completion) -> Json:
        logprobs = self._logprobs(part.logprobs) if self._with_logprobs else None
        return {"index": index, "logprobs": logprobs, "finish_reason": part.finish_reason}

    @abstractmethod
    def _content(self, text: str) -> Json: ...

    @abstractmethod
    def _delta(self, text: str) -> Json: ...

    @abstractmethod
    def _logprobs(self, scores: list[TokenScore]) -> Json: ...


class CompletionFormat(Format):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _content(self, text: str) -> Json:
        return {"text": text}

    _delta = _content

    def _logprobs(self, scores: list[TokenScore]) -> Json:
        return {
            "tokens": [self._tokenizer.label(score.token) for score in scores],
            "token_logprobs": [score.logprob for score in scores],
            "top_logprobs": [
                None if score.logprob is None else self._top(score, score.logprob) for score in scores
            ],
            "text_offset": [score.offset for score in scores],
        }

    def _top(self, score: TokenScore, logprob: float) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in (*score.alternatives, (score.token, logprob)):
            top.setdefault(self._tokenizer.label(token), value)
        return top


class ChatFormat(Format):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _begun = False

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str) -> Json:
        begun, self._begun = self._begun, True
        return {"delta": {"content": text} if begun else {"role": "assistant", "content": text}}

    def _logprobs(self, scores: list[TokenScore]) -> Json:
        return {
            "content": [
                self._entry(score.token, score.logprob)
                | {"top_logprobs": [self._entry(*alternative) for alternative in score.alternatives]}
                for score in scores
            ]
        }

    def _entry(self, token: int, logprob: float | None) -> Json:
        tokenizer = self._tokenizer
        return {
            "token": tokenizer.label(token),
            "logprob": logprob,
            "bytes": list(tokenizer.token_bytes(token)),
        }


def _usage(replies: Sequence[Completion]) -> Json:
    prompt = sum(reply.prompt_tokens for reply in replies)
    generated = sum(len(reply.token_ids) for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": generated,
        "total_tokens": prompt + generated,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in replies)},
    }
