"""Errors that a user can act on. Each message is one line that says what was wrong and what to do."""


class ExpertmeshError(Exception):
    """The base of all errors that are reported without a traceback."""


class ConfigError(ExpertmeshError, ValueError):
    """An option is invalid."""


class ModelError(ExpertmeshError):
    """A model is missing, damaged or not supported."""


class HostError(ExpertmeshError):
    """The host lacks memory, disk space or a port."""


class RequestError(ExpertmeshError, ValueError):
    """A request is invalid."""


class OverloadedError(ExpertmeshError):
    """The queue is full; the request may be sent again later."""


class WorkerError(ExpertmeshError):
    """A service failed or is not available."""


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def format_bytes(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"
