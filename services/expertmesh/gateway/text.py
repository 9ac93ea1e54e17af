"""Tokens to text as they arrive: whole characters only, and never a part of a stop string."""

from collections.abc import Callable, Sequence

UNFINISHED = "\ufffd"  # what a decoder gives for bytes that are not a character, or not yet
CHARACTER_TOKENS = 4  # the most that one character spans


class Detokenizer:
    """Decodes only the newest tokens, so that a token's cost does not grow with the text.

    They are decoded behind an anchor, the last tokens that gave whole characters, because a decoder may
    treat the start of a text differently.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int] = ()) -> None:
        self._decode = decode
        tails = (list(before[-count:]) for count in range(1, 2 * CHARACTER_TOKENS))
        self._anchor = next((tail for tail in tails if (text := decode(tail)) and UNFINISHED not in text), [])
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self.flush()
        if text.endswith(UNFINISHED):
            return self._settle_old(text)
        if text or not self._anchor:
            self._anchor = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        return self._behind_anchor(self._pending)

    def _behind_anchor(self, tokens: list[int]) -> str:
        return self._decode(self._anchor + tokens)[len(self._decode(self._anchor)) :]

    def _settle_old(self, text: str) -> str:
        """Gives out the start of a long run of invalid bytes, if it can be cut between characters."""
        if len(self._pending) > 3 * CHARACTER_TOKENS:
            old, new = self._pending[:-CHARACTER_TOKENS], self._pending[-CHARACTER_TOKENS:]
            if (settled := self._behind_anchor(old)) + self._decode(new) == text:
                self._anchor, self._pending = [], new
                return settled
        return ""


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
