"""One prompt's reply, assembled from the engine's outputs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

from expertmesh.core.errors import WorkerError
from expertmesh.core.messages import FinishReason, Output, Request
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.text import Detokenizer, StopScanner
from expertmesh.gateway.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenScore:
    token: int
    offset: int
    """Where its text starts, in characters."""
    logprob: float | None
    """Before temperature, top-k and top-p. The first token of a prompt has none."""
    alternatives: list[tuple[int, float]]
    """The most likely tokens in its place, best first, with their log probabilities."""


@dataclass
class Completion:
    """A reply or, while it is streamed, the part of it that is new."""

    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    """The generated tokens, with the one that ended the reply."""
    logprobs: list[TokenScore] = field(default_factory=list)
    """If they were asked for. With `echo`, the prompt's come first."""
    finish_reason: FinishReason | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def extend(self, part: Self) -> None:
        self.text += part.text
        self.token_ids += part.token_ids
        self.logprobs += part.logprobs
        self.finish_reason = part.finish_reason
        self.prompt_tokens, self.cached_tokens = part.prompt_tokens, part.cached_tokens

    @classmethod
    def join(cls, parts: Iterable[tuple[int, Self]], count: int) -> list[Self]:
        """The whole replies to `count` prompts, from their numbered parts."""
        replies = [cls() for _ in range(count)]
        for index, part in parts:
            replies[index].extend(part)
        return replies


class Generation:
    def __init__(self, request: Request, params: SamplingParams, tokenizer: Tokenizer, echoed: str) -> None:
        self.request = request
        self._echoed = echoed
        self._text = Detokenizer(tokenizer.decode, before=request.prompt)
        self._stops = StopScanner(params.stop_strings)
        self._offset = len(echoed)
        self._begun = False
        self._prompt_scores: list[TokenScore] = []
        if request.score_prompt:
            self._prompt_text = Detokenizer(partial(tokenizer.decode, keep_special_tokens=True))
            self._prompt_offset = 0
            self._score_prompt_token(request.prompt[0], None, [])

    def advance(self, output: Output) -> Completion | None:
        """Returns nothing while the prompt is being scored. A part with a finish reason is the last."""
        if output.error:
            raise WorkerError(output.error)
        for sample in output.prompt_scores:
            self._score_prompt_token(sample.token, sample.logprob, sample.alternatives)
        if not output.samples and not output.finish_reason:
            return None
        part = Completion(prompt_tokens=len(self.request.prompt), cached_tokens=output.cached_tokens)
        if not self._begun:
            self._begun = True
            part.text, part.logprobs = self._echoed, self._prompt_scores
        for sample in output.samples:
            part.token_ids.append(sample.token)
            if self.request.rule.logprobs is not None:
                part.logprobs.append(
                    TokenScore(sample.token, self._offset, sample.logprob, sample.alternatives)
                )
            text = "" if sample.token in self.request.end_ids else self._text.push(sample.token)
            self._offset += len(text)
            part.text += self._stops.push(text)
            if self._stops.stopped:
                break
        if output.finish_reason and not self._stops.stopped:
            part.text += self._stops.push(self._text.flush()) + self._stops.flush()
        part.finish_reason = "stop" if self._stops.stopped else output.finish_reason
        return part

    def _score_prompt_token(
        self, token: int, logprob: float | None, alternatives: list[tuple[int, float]]
    ) -> None:
        self._prompt_scores.append(TokenScore(token, self._prompt_offset, logprob, alternatives))
        piece = self._prompt_text.push(token)
        if self._prompt_offset or self._echoed.startswith(piece):  # a BOS that was added takes no room
            self._prompt_offset += len(piece)


class Replies:
    """The generations of one call."""

    def __init__(self, generations: Sequence[Generation], cancel: Callable[[int], None]) -> None:
        self.unfinished = {one.request.id: (index, one) for index, one in enumerate(generations)}
        self._cancel = cancel

    def advance(self, output: Output) -> tuple[int, Completion] | None:
        """The number of the output's prompt and the new part of its reply, if there is one."""
        if output.request not in self.unfinished:
            return None  # computed before the engine heard of a stop string
        index, generation = self.unfinished[output.request]
        part = generation.advance(output)
        if part and part.finish_reason:
            del self.unfinished[output.request]
            self._cancel(output.request)
        return (index, part) if part else None
