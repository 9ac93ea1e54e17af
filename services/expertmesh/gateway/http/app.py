"""The routes."""

import time
from collections.abc import Callable

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from expertmesh.core.deployment import Status
from expertmesh.core.errors import ExpertmeshError, WorkerError
from expertmesh.gateway.dispatcher import Dispatcher
from expertmesh.gateway.http.bodies import Body, ChatBody, CompletionBody, TokenizeBody
from expertmesh.gateway.http.errors import error_response
from expertmesh.gateway.http.formats import ChatFormat, CompletionFormat, Format, Json
from expertmesh.gateway.http.guard import Guard
from expertmesh.gateway.http.reply import Reply


def create_app(
    dispatcher: Dispatcher, model: str, api_key: str | None, status: Callable[[], Status | None]
) -> FastAPI:
    # The interactive pages load their scripts from other hosts, so they are off.
    app = FastAPI(title="expertmesh", docs_url=None, redoc_url=None)
    app.add_middleware(Guard, api_key=api_key)
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "expertmesh",
        "max_model_len": dispatcher.admission.context,
    }

    async def handle(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (ExpertmeshError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle)

    def check_model(name: str | None) -> None:
        if name and name != model:
            raise HTTPException(404, f"the model {name[:200]!r} does not exist; this server has {model!r}")

    def reply(body: Body, format: type[Format]) -> Response:
        check_model(body.model)
        return Reply(dispatcher, body, format, model)

    @app.post("/v1/chat/completions")
    async def chat(body: ChatBody) -> Response:
        return reply(body, ChatFormat)

    @app.post("/v1/completions")
    async def complete(body: CompletionBody) -> Response:
        return reply(body, CompletionFormat)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        tokens = await dispatcher.tokenize(body.prompt, body.add_special_tokens)
        return _json({"tokens": tokens, "count": len(tokens)})

    @app.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        check_model(name)
        return card

    @app.get("/health")
    async def health() -> Json:
        if dispatcher.unavailable:
            raise WorkerError(dispatcher.unavailable)
        return {"status": "ok"}

    @app.get("/status")
    async def get_status() -> Response:
        if (current := status()) is None:
            raise WorkerError("the deployment is still starting")
        return _json(current)

    return app


def _json(content: object) -> Response:
    return Response(msgspec.json.encode(content), media_type="application/json")
