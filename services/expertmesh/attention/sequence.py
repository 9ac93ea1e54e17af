"""A request's progress through the engine."""

import hashlib
from array import array

from expertmesh.core.kv_layout import BLOCK_POSITIONS
from expertmesh.core.messages import FinishReason, Request


class Sequence:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = list(request.prompt)
        self.blocks: list[int] = []
        self.computed = 0  # positions whose keys and values are in `blocks`
        self.published = 0  # blocks that the prefix index has been told of
        self.scored = 0 if request.score_prompt else len(self.tokens) - 1  # the next position to need logits
        self.cached_tokens = 0
        self.preempted = False
        self._hashes: list[bytes] = []

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def finish_reason(self) -> FinishReason | None:
        """Asked once a token has been drawn."""
        generated = len(self.tokens) - len(self.request.prompt)
        if generated and self.tokens[-1] in self.request.end_ids:
            return "stop"
        return "length" if generated >= self.request.max_tokens else None

    def hashes(self, start: int, end: int) -> list[bytes]:
        """Names full blocks by the salt and by every token up to their ends."""
        for block in range(len(self._hashes), end):
            parent = self._hashes[-1] if block else hashlib.sha256(self.request.salt).digest()
            tokens = array("i", self.tokens[block * BLOCK_POSITIONS : (block + 1) * BLOCK_POSITIONS])
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[start:end]
