"""Sends admitted requests to the engine, and each output to the caller that waits for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from typing import TypeAlias, TypeVar

from expertmesh.core.config import ServeConfig
from expertmesh.core.errors import OverloadedError, RequestError, WorkerError
from expertmesh.core.messages import Output
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.admission import Admission, Chat, Prompt
from expertmesh.gateway.generation import Completion, Replies
from expertmesh.transport.engine import EngineClient

Parts: TypeAlias = AsyncIterator[tuple[int, Completion]]  # each with the number of its prompt
Result = TypeVar("Result")

LARGE_PROMPT = 100_000  # characters or tokens


class Dispatcher:
    def __init__(self, admission: Admission, engine: EngineClient, config: ServeConfig) -> None:
        self.admission = admission
        self.client_timeout = config.client_timeout
        self.unavailable: str | None = None  # why no request can be taken
        self.idle = asyncio.Event()
        self.idle.set()
        self._engine = engine
        self._max_requests = config.max_requests
        self._large_prompts = ThreadPoolExecutor(1)
        self._taken = 0  # prompts, from before they are tokenised until their call ends
        # By unfinished request; a call's requests share one.
        self._inboxes: dict[int, asyncio.Queue[Output]] = {}

    async def run(self) -> None:
        """Delivers outputs until the engine goes, and then fails every request."""
        try:
            async for outputs in self._engine.steps():
                for output in outputs:
                    if inbox := self._inboxes.get(output.request):
                        inbox.put_nowait(output)
                        if output.is_last:
                            del self._inboxes[output.request]
        except WorkerError as error:
            self.fail(str(error))

    def fail(self, cause: str) -> None:
        self.unavailable = cause
        for request, inbox in self._inboxes.items():
            inbox.put_nowait(Output(request, error=cause))

    async def tokenize(self, text: str, add_special_tokens: bool) -> list[int]:
        with self._slots(1):
            return await self._in_thread(
                [text], lambda: self.admission.tokenizer.encode(text, add_special_tokens)
            )

    @asynccontextmanager
    async def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> AsyncIterator[Parts]:
        """Entering refuses or starts all the prompts. Leaving cancels those that are unfinished."""
        with self._slots(len(prompts)):
            generations = await self._in_thread(
                prompts, lambda: [self.admission.admit(one, params) for one in prompts]
            )
            if self.unavailable:
                raise WorkerError(self.unavailable)
            inbox: asyncio.Queue[Output] = asyncio.Queue()
            self._inboxes.update({one.request.id: inbox for one in generations})
            try:
                self._engine.add([one.request for one in generations])
                yield self._parts(Replies(generations, self._cancel), inbox)
            finally:
                for generation in generations:
                    self._cancel(generation.request.id)

    @contextmanager
    def _slots(self, count: int) -> Iterator[None]:
        if count > self._max_requests:
            raise RequestError(f"the request has {count} prompts; the most allowed is {self._max_requests}")
        if self._taken + count > self._max_requests:
            raise OverloadedError(f"the server already has {self._taken} prompts; try again shortly")
        self._taken += count
        self.idle.clear()
        try:
            yield
        finally:
            self._taken -= count
            if not self._taken:
                self.idle.set()

    async def _in_thread(self, prompts: Sequence[Prompt], work: Callable[[], Result]) -> Result:
        """Tokenising takes much memory, so large prompts take turns, in a queue that small ones pass."""
        size = sum(len(str(one.messages) if isinstance(one, Chat) else one) for one in prompts)
        executor = self._large_prompts if size > LARGE_PROMPT else None
        return await asyncio.get_running_loop().run_in_executor(executor, work)

    async def _parts(self, replies: Replies, inbox: asyncio.Queue[Output]) -> Parts:
        while replies.unfinished:
            if numbered := replies.advance(await inbox.get()):
                yield numbered

    def _cancel(self, request: int) -> None:
        if self._inboxes.pop(request, None):
            self._engine.cancel(request)
