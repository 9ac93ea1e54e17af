"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from expertmesh.core.errors import OverloadedError, RequestError

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 503: "server_error"}
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def error_body(error: Exception) -> dict[str, Any]:
    kind = ERROR_TYPES.get(_status(error), "invalid_request_error")
    message = _message(error).encode(errors="backslashreplace").decode()
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def error_response(error: Exception) -> JSONResponse:
    status = _status(error)
    return JSONResponse(error_body(error), status, HEADERS.get(status))


def _status(error: Exception) -> int:
    match error:
        case HTTPException():
            return error.status_code
        case RequestError() | RequestValidationError():
            return 400
        case OverloadedError():
            return 429
    return 503


def _message(error: Exception) -> str:
    if isinstance(error, HTTPException):
        return error.detail
    if not isinstance(error, RequestValidationError):
        return str(error)
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']}"
    if len(first["loc"]) == 1:
        return "the body must be a JSON object, sent with 'Content-Type: application/json'"
    return f"{first['loc'][1]}: {first['msg']}"
