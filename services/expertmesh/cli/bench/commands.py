"""`bench speed` and `bench quality`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Column, Table

from expertmesh.cli.bench.quality import compare
from expertmesh.cli.bench.speed import Case, measure, median_speed
from expertmesh.cli.bench.targets import LocalTarget, ServerTarget, Target
from expertmesh.cli.client import Client
from expertmesh.cli.text import read_text
from expertmesh.core.config import EngineConfig
from expertmesh.core.errors import ConfigError
from expertmesh.llm import LLM

WARM_UP = Case(prompt=16, streams=1, generate=2)


def cases(prompts: str, streams: str, generate: int) -> list[Case]:
    return [Case(prompt, count, generate) for prompt in _numbers(prompts) for count in _numbers(streams)]


def speed(
    name: str,
    config: EngineConfig,
    api_key: str | None,
    todo: list[Case],
    repeats: int,
    text: Path | None,
    as_json: bool,
) -> None:
    content = sample_text(text)
    target: Target
    if "://" not in name:
        target = LocalTarget(LLM(name, **msgspec.structs.asdict(config)))
    elif config == EngineConfig():
        target = ServerTarget(Client(name, api_key))
    else:
        raise ConfigError("a running server keeps its own options; give them to `expertmesh serve`")
    tokens = target.tokenize(content)
    measure(target, WARM_UP, tokens)
    rows = []
    for case in todo:
        result = median_speed([measure(target, case, tokens) for _ in range(repeats)])
        memory = target.memory()
        rows.append(asdict(case) | asdict(result) | {"memory_mb": memory and round(memory / 1e6)})
    _show(rows, as_json, ".1f")


def quality(
    model: str, config: EngineConfig, text: Path | None, windows: int, window: int, as_json: bool
) -> None:
    content, options = sample_text(text), msgspec.structs.asdict(config)
    llm = LLM(model, **options)
    tokens = llm.tokenizer.encode(content)
    if len(tokens) < windows * window:
        raise ConfigError(f"the text has {len(tokens)} tokens, too few for {windows} windows of {window}")
    exact = options | {"quantize": None, "quantize_kv": None}
    reference = llm if exact == options else LLM(model, **exact)
    runs = [tokens[start : start + window] for start in range(0, windows * window, window)]
    result = compare(llm.logits, reference.logits, runs)
    _show([asdict(result) | {"weights_mb": round(llm.weight_bytes / 1e6)}], as_json, ".4f")


def sample_text(path: Path | None) -> str:
    from pydoc_data.topics import topics

    text = read_text(path) if path else "\n".join(topics.values())
    if not text:
        raise ConfigError(f"{path} is empty")
    return text


def _numbers(listed: str) -> list[int]:
    parts = [part.strip() for part in listed.split(",")]
    if not all(part.isdecimal() and 0 < int(part) < 2**24 for part in parts):
        raise ConfigError(f"{listed!r} must be positive whole numbers separated by commas, such as 128,512")
    return list(map(int, parts))


def _show(rows: list[dict[str, Any]], as_json: bool, precision: str) -> None:
    if as_json:
        print(json.dumps(rows, indent=2))
        return
    names = (name.replace("_per_", "/").replace("_", "\n") for name in rows[0])
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for row in rows:
        cells = (format(value, precision) if isinstance(value, float) else value for value in row.values())
        table.add_row(*("-" if cell is None else str(cell) for cell in cells))
    Console().print(table)
