"""Text to tokens and back, and the chat template."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import tokenizers

from expertmesh.core.errors import RequestError, first_line
from expertmesh.models.vocabulary import CHAT_FORMAT, TOKENIZER, ChatFormat

Message: TypeAlias = Mapping[str, Any]

# Byte-level vocabularies spell printable bytes as themselves, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)
}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER))
        self._chat = msgspec.json.decode((folder / CHAT_FORMAT).read_bytes(), type=ChatFormat)
        self.has_chat_template = self._chat.template is not None
        self.token_bytes = cache(self._token_bytes)
        end = self._backend.token_to_id(self._chat.special_tokens.get("eos_token", ""))
        self.end_ids: frozenset[int] = frozenset() if end is None else frozenset({end})

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt has a lone surrogate at character {error.start}") from None
        # Unlike `encode`, this releases the GIL.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, tokens: Sequence[int], keep_special_tokens: bool = False) -> str:
        text: str = self._backend.decode(tokens, skip_special_tokens=not keep_special_tokens)
        return text

    def label(self, token: int) -> str:
        """A token's text or, if that is not whole characters, its bytes as OpenAI spells them."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which need not be whole characters."""
        text = self.decode([token, token], keep_special_tokens=True)
        if "\ufffd" not in text:
            # A decoder may drop a leading space, so measure the second of two.
            return text[len(self.decode([token], keep_special_tokens=True)) :].encode()
        piece = self._backend.id_to_token(token) or ""
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(fallback[1])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else piece.encode()

    @cached_property
    def longest_token(self) -> int:
        """In characters."""
        return max(map(len, self._backend.get_vocab()))

    def warm_up(self) -> None:
        """Imports and compiles what the first chat would wait for."""
        with suppress(RequestError):
            self.render_chat([{"role": "user", "content": "Hello"}])

    def render_chat(self, messages: Sequence[Message]) -> str:
        """The text that the assistant continues. It has its special tokens: encode it without adding any."""
        from transformers.utils.chat_template_utils import render_jinja_template

        template = self._chat.template
        if template is None:
            raise RequestError("this model has no chat template; send it a plain prompt instead")
        if not messages:
            raise RequestError("messages is empty")
        conversation = [_normalise(message, template) for message in messages]
        variables: dict[str, Any] = self._chat.special_tokens
        try:
            rendered = render_jinja_template(
                [conversation], chat_template=template, add_generation_prompt=True, **variables
            )[0]
        except Exception as error:  # a template is a program, and complains in any way that it likes
            raise RequestError(f"the chat template refused the messages: {first_line(error)}") from None
        return str(rendered[0])


def _normalise(message: Message, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError("each message must have a role and content")
    role, content = message.get("role"), message.get("content")
    if role not in ("system", "developer", "user", "assistant"):
        raise RequestError(f"a message's role must be system, developer, user or assistant, not {role!r}")
    if role == "developer" and not re.search("""['"]developer['"]""", template):
        role = "system"
    if isinstance(content, list):
        content = "\n".join(_text_of(part) for part in content)
    if not isinstance(content, str):
        raise RequestError("a message's content must be a string or a list of text parts")
    return {**message, "role": role, "content": content}


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise RequestError(f"content of type {kind!r} is not supported; only text is")
    raise RequestError('a part of a message must look like {"type": "text", "text": "..."}')
