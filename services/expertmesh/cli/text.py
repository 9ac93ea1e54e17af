"""Reading the user's text."""

import sys
from pathlib import Path

from expertmesh.core.errors import RequestError


def read_text(path: Path | None) -> str:
    """A UTF-8 file, or standard input, without a byte-order mark and with plain line ends."""
    name = path or "standard input"
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig") as file:  # noqa: PTH123
            text = file.read()
    except OSError as error:
        raise RequestError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise RequestError(f"{name} is not UTF-8 at byte {error.start}; save it as UTF-8") from None
    if "\0" in text:
        raise RequestError(f"{name} has NUL bytes, as UTF-16 does; save it as UTF-8")
    return text
