"""Sends admitted requests to the engine, and each output to the caller that waits for it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TypeAlias

from expertmesh.core.errors import OverloadedError, RequestError, WorkerError
from expertmesh.core.messages import Output
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.admission import Admission, Prompt
from expertmesh.gateway.generation import Completion, Replies
from expertmesh.transport.engine import EngineClient

Parts: TypeAlias = AsyncIterator[tuple[int, Completion]]  # each with the number of its prompt


class Dispatcher:
    def __init__(self, admission: Admission, engine: EngineClient, max_requests: int) -> None:
        self.admission = admission
        self.unavailable: str | None = None  # why no request can be taken
        self.idle = asyncio.Event()
        self.idle.set()
        self._engine = engine
        self._max_requests = max_requests
        self._taken = 0  # prompts, from before they are tokenised until their call ends
        self._inboxes: dict[
            int, asyncio.Queue[Output]
        ] = {}  # by unfinished request; a call's requests share one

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
            self.unavailable = str(error)
            for request, inbox in self._inboxes.items():
                inbox.put_nowait(Output(request, error=self.unavailable))

    @asynccontextmanager
    async def generate(self, prompts: Sequence[Prompt], params: SamplingParams) -> AsyncIterator[Parts]:
        """Entering refuses or starts all the prompts. Leaving cancels those that are unfinished."""
        if len(prompts) > self._max_requests:
            raise RequestError(
                f"the request has {len(prompts)} prompts; the most allowed is {self._max_requests}"
            )
        if self._taken + len(prompts) > self._max_requests:
            raise OverloadedError(f"the server already has {self._taken} prompts; try again shortly")
        self._taken += len(prompts)
        self.idle.clear()
        generations = []
        try:
            generations = await asyncio.to_thread(
                lambda: [self.admission.admit(one, params) for one in prompts]
            )
            if self.unavailable:
                raise WorkerError(self.unavailable)
            inbox: asyncio.Queue[Output] = asyncio.Queue()
            self._inboxes.update({one.request.id: inbox for one in generations})
            self._engine.add([one.request for one in generations])
            yield self._parts(Replies(generations, self._cancel), inbox)
        finally:
            self._taken -= len(prompts)
            if not self._taken:
                self.idle.set()
            for generation in generations:
                self._cancel(generation.request.id)

    async def _parts(self, replies: Replies, inbox: asyncio.Queue[Output]) -> Parts:
        while replies.unfinished:
            if numbered := replies.advance(await inbox.get()):
                yield numbered

    def _cancel(self, request: int) -> None:
        if self._inboxes.pop(request, None):
            self._engine.cancel(request)
