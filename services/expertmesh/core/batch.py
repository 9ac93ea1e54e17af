"""The tokens of one step."""

from dataclasses import dataclass, field


@dataclass
class Batch:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)  # by token
    table_starts: list[int] = field(default_factory=list)  # by token: where its sequence starts in `tables`
    tables: list[int] = field(default_factory=list)  # the sequences' KV blocks, one after another
    wanted: list[int] = field(default_factory=list)  # the tokens whose logits are needed, ascending
