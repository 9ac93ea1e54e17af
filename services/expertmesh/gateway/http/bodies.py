"""Request bodies, and their translation to prompts and parameters. Unknown fields are ignored."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from expertmesh.core.errors import RequestError
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.admission import Chat, Prompt

Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # otherwise a million wrong items make a million errors


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    # Features that we lack, with the values that ask for nothing. Ignoring others would give a wrong reply.
    UNSUPPORTED: ClassVar[dict[str, list[object]]] = {
        "n": [1],
        "best_of": [1],
        "suffix": [""],
        "logit_bias": [{}],
        "presence_penalty": [0],
        "frequency_penalty": [0],
        "repetition_penalty": [1],
        "min_p": [0],
        "min_tokens": [0],
        "stop_token_ids": [[]],
        "tools": [[]],
        "functions": [[]],
        "tool_choice": ["none", "auto"],
        "function_call": ["none", "auto"],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "audio": [],
        "guided_json": [],
        "guided_regex": [],
        "guided_choice": [],
        "guided_grammar": [],
        "structured_outputs": [],
    }

    model: str | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | List[str] | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def params(self) -> SamplingParams:
        for name, value in (self.model_extra or {}).items():
            if name in self.UNSUPPORTED and value is not None and value not in self.UNSUPPORTED[name]:
                raise RequestError(f"{name} is not supported")
        shared = ("max_tokens", "temperature", "top_k", "top_p", "seed", "stop", "ignore_eos")
        options = {name: getattr(self, name) for name in shared} | self._own_params()
        return SamplingParams(**{name: value for name, value in options.items() if value is not None})

    def _own_params(self) -> dict[str, Any]:
        raise NotImplementedError


class CompletionBody(Body):
    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool | None = None

    def prompts(self) -> list[Prompt]:
        prompt: Any = self.prompt
        return [prompt] if not prompt or isinstance(prompt, str) or isinstance(prompt[0], int) else prompt

    def _own_params(self) -> dict[str, Any]:
        return {"logprobs": self.logprobs, "echo": self.echo}


class ChatBody(Body):
    messages: List[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None

    def prompts(self) -> list[Prompt]:
        return [Chat(self.messages)]

    def _own_params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return {
            "max_tokens": self.max_tokens
            if self.max_completion_tokens is None
            else self.max_completion_tokens,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }


class TokenizeBody(BaseModel):
    prompt: str
    add_special_tokens: bool = True
