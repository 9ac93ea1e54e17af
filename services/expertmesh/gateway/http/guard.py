"""Checks the key and bounds the body before a route sees a request."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from expertmesh.gateway.access import KEY_NEEDED, LARGEST_REQUEST_BYTES, is_authorized
from expertmesh.gateway.http.errors import error_response


class Guard:
    def __init__(self, app: ASGIApp, api_key: str | None) -> None:
        self._app = app
        self._api_key = api_key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authorization = dict(scope["headers"]).get(b"authorization", b"")
        if scope["path"] != "/health" and not is_authorized(self._api_key, authorization):
            return await error_response(HTTPException(401, KEY_NEEDED))(scope, receive, send)
        received = 0

        async def bounded_receive() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > LARGEST_REQUEST_BYTES:
                raise HTTPException(
                    413, f"the body is larger than the limit of {LARGEST_REQUEST_BYTES} bytes"
                )
            return message

        return await self._app(scope, bounded_receive, send)
