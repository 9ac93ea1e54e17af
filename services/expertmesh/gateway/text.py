"""Tokens to text as they arrive: whole characters only, and never a part of a stop string."""

from collections.abc import Callable, Sequence

CONTEXT_TOKENS = 4  # enough to hold one character, and for a decoder to know that the text has begun


class Detokenizer:
    """Decodes a short window of tokens at a time, so that a token's cost does not grow with the text."""

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        self._window = list(before[-CONTEXT_TOKENS:])
        self._given = len(decode(self._window).rstrip("\ufffd"))  # characters of the window's text
        self._held = ""

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        # Only the last few replacement characters can be an unfinished character.
        settled = max(len(text.rstrip("\ufffd")), len(text) - 3, self._given)
        new, self._held, self._given = text[self._given : settled], text[settled:], settled
        if len(self._window) > 2 * CONTEXT_TOKENS:
            self._shorten(text)
        return new

    def flush(self) -> str:
        return self._held

    def _shorten(self, text: str) -> None:
        """Drops old tokens, at a place that does not change how the rest decode."""
        for keep in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS):
            tail = self._decode(self._window[-keep:])
            if len(tail) > len(self._held) and text.endswith(tail):
                self._window, self._given = self._window[-keep:], len(tail) - len(self._held)
                return


class StopScanner:
    """Holds back text for as long as it could be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._longest = max(map(len, stops), default=0)
        self._held = ""
        self.stopped = False

    def push(self, text: str) -> str:
        text, self._held = self._held + text, ""
        if matches := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            tail = text[start:]
            if any(stop.startswith(tail) for stop in self._stops):
                self._held = tail
                return text[:start]
        return text

    def flush(self) -> str:
        return self._held
