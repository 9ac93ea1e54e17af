"""The Python API: all the services in one process, without Ray."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from numbers import Integral
from typing import cast

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from expertmesh.attention.forward import Forward
from expertmesh.attention.worker import AttentionWorker
from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.budget import context_length, kv_capacity
from expertmesh.core.config import EngineConfig, Precision
from expertmesh.core.errors import ExpertmeshError, RequestError, WorkerError
from expertmesh.core.host import available_memory, core_budget
from expertmesh.core.kv_layout import KvLayout
from expertmesh.core.messages import DrawRule
from expertmesh.core.params import SamplingParams
from expertmesh.experts.worker import ExpertWorker
from expertmesh.gateway.admission import Admission, Chat, Prompt
from expertmesh.gateway.generation import Completion, Replies
from expertmesh.gateway.tokenizer import Message
from expertmesh.kv_cache.worker import KvCacheWorker
from expertmesh.models.cache import packed_model
from expertmesh.models.hub import open_checkpoint
from expertmesh.sampling.worker import SamplingWorker
from expertmesh.transport.local import LocalExperts, SharedEngine

__all__ = ["LLM", "Completion", "ExpertmeshError", "SamplingParams"]

DEFAULTS = SamplingParams()


class LLM:
    """A model in this process. Calls from several threads are batched together."""

    def __init__(
        self, model: str | os.PathLike[str], quantize: Precision | None = None, **options: object
    ) -> None:
        """`model` is a hub name or a folder. `options` are the other fields of `EngineConfig`."""
        config = EngineConfig.parse({"quantize": quantize, **options})
        self.ops = ops = CpuOps(core_budget(config.threads))
        with ops.pinned():
            packed = packed_model(open_checkpoint(os.fspath(model)), config.quantize, ops.quantize)
        self.weight_bytes = packed.manifest.weight_bytes
        spec = packed.spec
        kv_blocks = kv_capacity(config, spec, self.weight_bytes, 1, available_memory())
        self.kv_cache = KvCacheWorker(KvLayout(spec, config), kv_blocks)
        experts = LocalExperts(ExpertWorker(packed, ops), ops, config.step_tokens, spec.width)
        forward = Forward(packed, config, ops, experts, self.kv_cache.pool, kv_blocks)
        self.engine = AttentionWorker(config, forward, self.kv_cache, SamplingWorker(packed, ops))
        self._admission = Admission(packed, context_length(spec, kv_blocks))
        self.tokenizer = self._admission.tokenizer
        self._shared = SharedEngine(self.engine, ops.pinned)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] = DEFAULTS
    ) -> list[Completion]:
        """Completes each prompt, which is a string or a list of token ids. One prompt is a batch of one."""
        batch = _as_batch(prompts)
        return Completion.join(self.stream_batch(batch, params), len(batch))

    def chat(self, messages: Sequence[Message], params: SamplingParams = DEFAULTS) -> Completion:
        """The assistant's reply to messages like {"role": "user", "content": "Hello"}."""
        return self.generate(Chat(messages), params)[0]

    def stream(self, prompt: Prompt, params: SamplingParams = DEFAULTS) -> Iterator[Completion]:
        """Yields a reply in parts. Closing the iterator cancels the request."""
        return (part for _, part in self.stream_batch([prompt], params))

    def stream_batch(
        self, prompts: Sequence[Prompt], params: SamplingParams | Sequence[SamplingParams] = DEFAULTS
    ) -> Iterator[tuple[int, Completion]]:
        """Yields the parts of several replies as they come, each with the number of its prompt."""
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else params
        if len(each) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(each)} sets of parameters")
        generations = list(map(self._admission.admit, prompts, each))
        replies = Replies(generations, self._shared.cancel)
        with closing(self._shared.outputs([generation.request for generation in generations])) as outputs:
            yield from filter(None, map(replies.advance, outputs))

    def logits(self, prompt: Prompt) -> NDArray[np.float32]:  # [tokens, vocabulary]
        """Row i holds the logits of the token that follows token i of the prompt."""
        request = self._admission.admit(prompt, SamplingParams(max_tokens=0)).request
        request = replace(request, max_tokens=1, score_prompt=True, rule=DrawRule(keep_logits=True))
        rows = bytearray()
        for output in self._shared.outputs([request]):
            if output.error:
                raise WorkerError(output.error)
            for sample in output.prompt_scores + output.samples:
                rows += sample.logits
        return np.frombuffer(rows, np.float32).reshape(len(request.prompt), -1)


def _as_batch(prompts: Prompt | Sequence[Prompt]) -> Sequence[Prompt]:
    single = isinstance(prompts, str | Chat) or (len(prompts) > 0 and isinstance(prompts[0], Integral))
    return cast(Sequence[Prompt], [prompts] if single else prompts)
