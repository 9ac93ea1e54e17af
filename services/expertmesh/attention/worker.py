"""One step: schedule, run the layers, sample, and report."""

from collections.abc import Callable
from itertools import islice

from expertmesh.attention.scheduler import Chunk, Scheduler
from expertmesh.core.batch import Batch
from expertmesh.core.config import EngineConfig
from expertmesh.core.messages import Draw, Output, Request, Sample
from expertmesh.core.ops import Buffer
from expertmesh.core.protocols import BlockStore, Sampler


class AttentionWorker:
    """An `Engine`."""

    def __init__(
        self, config: EngineConfig, forward: Callable[[Batch], Buffer], store: BlockStore, sampler: Sampler
    ) -> None:
        self.scheduler = Scheduler(config, store)
        self._forward = forward
        self._sampler = sampler

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)

    def cancel(self, request: int) -> None:
        self.scheduler.remove(request)

    def step(self) -> list[Output]:
        chunks = self.scheduler.schedule()
        if not chunks:
            return self._fail_oldest()
        batch = Batch()
        draws = [_append(batch, chunk) for chunk in chunks]
        hidden = self._forward(batch)
        flat = [draw for of_chunk in draws for draw in of_chunk]
        samples = iter(self._sampler.sample(hidden, flat) if flat else ())
        outputs = []
        for chunk, of_chunk in zip(chunks, draws, strict=True):
            self.scheduler.complete(chunk)
            if of_chunk:
                outputs.append(self._advance(chunk, list(islice(samples, len(of_chunk)))))
        return outputs

    def _advance(self, chunk: Chunk, samples: list[Sample]) -> Output:
        sequence, request = chunk.sequence, chunk.sequence.request
        output = Output(request.id, prompt_scores=samples, cached_tokens=sequence.cached_tokens)
        sequence.scored = chunk.end
        if any(sample.token < 0 for sample in samples):
            output = Output(request.id, error="the model's output is not finite")
        elif not sequence.pending:
            drawn = samples.pop()
            if request.max_tokens:
                output.samples = [drawn]
                sequence.tokens.append(drawn.token)
            output.finish_reason = sequence.finish_reason
        if output.is_last:
            self.scheduler.remove(request.id)
        return output

    def _fail_oldest(self) -> list[Output]:
        for request, sequence in self.scheduler.running.items():
            error = f"the host has no memory left to grow the KV cache past {sequence.computed} tokens"
            self.scheduler.remove(request)
            return [Output(request, error=error)]
        return []


def _append(batch: Batch, chunk: Chunk) -> list[Draw]:
    """Adds a chunk to the batch, and returns a draw for each of its positions that needs logits."""
    sequence, start, end = chunk
    tokens = sequence.tokens
    scored = range(max(start, sequence.scored), end)
    batch.wanted += (len(batch.tokens) + position - start for position in scored)
    batch.tokens += tokens[start:end]
    batch.positions += range(start, end)
    batch.table_starts += [len(batch.tables)] * (end - start)
    batch.tables += sequence.blocks
    return [
        Draw(
            sequence.request.rule, position + 1, tokens[position + 1] if position + 1 < len(tokens) else None
        )
        for position in scored
    ]
