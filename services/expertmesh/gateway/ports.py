"""Listening addresses."""

import os
import socket

from expertmesh.core.errors import HostError


def bind(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (socket.gaierror, UnicodeError):
        raise HostError(f"cannot listen on {host}: there is no such host") from None
    except OSError as error:
        cause = os.strerror(error.errno or 0).lower()
        raise HostError(
            f"cannot listen on {endpoint(host, port)}: {cause}; choose another {flag} or --host"
        ) from None


def endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
