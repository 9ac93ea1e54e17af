"""The gRPC API, with the standard health and reflection services."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from expertmesh.core.errors import ExpertmeshError, HostError, OverloadedError, RequestError
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.access import KEY_NEEDED, LARGEST_REQUEST_BYTES, is_authorized
from expertmesh.gateway.admission import Chat, Prompt
from expertmesh.gateway.dispatcher import Dispatcher
from expertmesh.gateway.generation import Completion
from expertmesh.gateway.ports import endpoint
from expertmesh.v1 import inference_pb2 as messages
from expertmesh.v1 import inference_pb2_grpc

SERVICE_NAME = messages.DESCRIPTOR.services_by_name["Inference"].full_name
CODES = {RequestError: grpc.StatusCode.INVALID_ARGUMENT, OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED}
FINISH_REASONS = {
    None: messages.FINISH_REASON_UNSPECIFIED,
    "stop": messages.FINISH_REASON_STOP,
    "length": messages.FINISH_REASON_LENGTH,
}


class RpcServer:
    def __init__(self, dispatcher: Dispatcher, host: str, port: int, api_key: str | None) -> None:
        # With SO_REUSEPORT, which is gRPC's default, a second server would silently share the port.
        options = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", LARGEST_REQUEST_BYTES)]
        self._server = grpc.aio.server(interceptors=[KeyCheck(api_key)], options=options)
        self._health = health.aio.HealthServicer()
        inference_pb2_grpc.add_InferenceServicer_to_server(Inference(dispatcher), self._server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        try:
            self.address = endpoint(host, self._server.add_insecure_port(endpoint(host, port)))
        except RuntimeError:
            raise HostError(f"cannot listen on {endpoint(host, port)}; choose another --grpc-port") from None

    async def start(self) -> None:
        await self._health.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()

    async def report_unavailable(self) -> None:
        await self._health.enter_graceful_shutdown()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


class KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, api_key: str | None) -> None:
        self._api_key = api_key

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        authorization = str(dict(details.invocation_metadata or ()).get("authorization", "")).encode()
        if details.method.startswith(f"/{health.SERVICE_NAME}/") or is_authorized(
            self._api_key, authorization
        ):
            return await continuation(details)

        async def refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, KEY_NEEDED)

        return grpc.stream_stream_rpc_method_handler(refuse)


class Inference(inference_pb2_grpc.InferenceServicer):
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    async def Generate(  # type: ignore[override]  # noqa: N802
        self, request: messages.GenerateRequest, context: Any
    ) -> None:
        try:
            async with self._dispatcher.generate([_prompt(request)], _params(request.params)) as parts:
                async for _, part in parts:
                    async with asyncio.timeout(self._dispatcher.client_timeout):
                        await context.write(_response(part))
        except TimeoutError:
            await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the stream was left unread for too long")
        except ExpertmeshError as error:
            await context.abort(CODES.get(type(error), grpc.StatusCode.UNAVAILABLE), str(error))


def _prompt(request: messages.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "tokens":
            return request.tokens.ids
        case "chat":
            return Chat(
                [{"role": message.role, "content": message.content} for message in request.chat.messages]
            )
    return request.text


def _params(params: messages.SamplingParams) -> SamplingParams:
    return SamplingParams(**{field.name: value for field, value in params.ListFields()})


def _response(part: Completion) -> messages.GenerateResponse:
    return messages.GenerateResponse(
        text=part.text,
        token_ids=part.token_ids,
        logprobs=[
            messages.TokenScore(
                token=score.token,
                logprob=score.logprob,
                alternatives=[
                    messages.Alternative(token=token, logprob=value) for token, value in score.alternatives
                ],
            )
            for score in part.logprobs
        ],
        finish_reason=FINISH_REASONS[part.finish_reason],
        prompt_tokens=part.prompt_tokens,
        cached_tokens=part.cached_tokens,
    )
