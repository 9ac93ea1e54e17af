"""A generation as an HTTP response, which stops the work as soon as the client leaves."""

import asyncio
from contextlib import suppress

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from expertmesh.core.errors import ExpertmeshError
from expertmesh.gateway.dispatcher import Dispatcher, Parts
from expertmesh.gateway.generation import Completion
from expertmesh.gateway.http.bodies import Body
from expertmesh.gateway.http.errors import error_body
from expertmesh.gateway.http.formats import Format

MOST_SCORES_ON_LOOP = 64  # formatting a whole prompt's would hold up every other stream
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Reply(Response):
    def __init__(self, dispatcher: Dispatcher, body: Body, format: type[Format], model: str) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request = body
        self._prompts, self._params = body.prompts(), body.params()
        self._format = format(model, dispatcher.admission.tokenizer, self._params.logprobs is not None)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is that the client has gone.
        answer, departure = (
            asyncio.ensure_future(self._answer(scope, receive, send)),
            asyncio.ensure_future(receive()),
        )
        try:
            await asyncio.wait([answer, departure], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            departure.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._dispatcher.generate(self._prompts, self._params) as parts:
            if self._request.stream:
                with suppress(TimeoutError):  # the server closes a connection whose response is unfinished
                    await self._stream(parts, send)
                return None
            replies = Completion.join([part async for part in parts], len(self._prompts))
        content = await asyncio.to_thread(lambda: msgspec.json.encode(self._format.whole(replies)))
        return await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, parts: Parts, send: Send) -> None:
        async def emit(data: bytes, more: bool = True) -> None:
            async with asyncio.timeout(self._dispatcher.client_timeout):
                await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": more})

        def encode(index: int, part: Completion) -> bytes:
            return msgspec.json.encode(self._format.chunk(index, part))

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        replies = [Completion() for _ in self._prompts]
        try:
            async for index, part in parts:
                replies[index].extend(part)
                large = len(part.logprobs) > MOST_SCORES_ON_LOOP
                await emit(await asyncio.to_thread(encode, index, part) if large else encode(index, part))
        except ExpertmeshError as error:
            return await emit(msgspec.json.encode(error_body(error)), more=False)
        if self._request.stream_options and self._request.stream_options.include_usage:
            await emit(msgspec.json.encode(self._format.usage_chunk(replies)))
        return await emit(b"[DONE]", more=False)
