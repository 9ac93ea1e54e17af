"""Calls to a running server."""

import http.client
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from expertmesh.core.deployment import Status
from expertmesh.core.errors import WorkerError


class Client:
    def __init__(self, url: str, api_key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"}
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"

    def status(self) -> Status:
        with self.open("/status", timeout=10) as response:
            return msgspec.json.decode(response.read(), type=Status)

    @contextmanager
    def open(
        self, route: str, body: object = None, timeout: float | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        data = None if body is None else msgspec.json.encode(body)
        try:
            request = urllib.request.Request(self._url + route, data, self._headers)
            with urllib.request.urlopen(request, timeout=timeout) as response:
                yield response
        except urllib.error.HTTPError as error:
            raise WorkerError(f"{self._url} answered {error.code}: {_explanation(error)}") from None
        except (OSError, ValueError, http.client.HTTPException, msgspec.DecodeError) as error:
            cause = getattr(error, "reason", error)
            raise WorkerError(f"no expertmesh server answers at {self._url}: {cause}") from None


def _explanation(error: urllib.error.HTTPError) -> str:
    if error.code == 401:
        return "give the server's key with --api-key"
    try:
        return str(msgspec.json.decode(error.read())["error"]["message"])
    except (msgspec.DecodeError, LookupError, TypeError):
        return error.reason
