"""A Hugging Face checkpoint in a folder, checked when it is opened and read a tensor at a time."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (gives NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from expertmesh.core.errors import ModelError, first_line, format_bytes
from expertmesh.models.families import family_of
from expertmesh.models.tensors import Source, Tensor, tensors_of

FLOAT_FORMATS = {"F32": "f32", "F16": "f16", "BF16": "bf16"}
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self.config = read_json(folder / "config.json")
        self._family = family_of(self.config)
        self.spec = self._family.spec(self.config)
        self._shards = self._find_shards()
        self._homes = {name: shard for shard in self._shards for name in _open(shard).keys()}  # noqa: SIM118
        if not any((folder / name).exists() for name in TOKENIZER_FILES):
            raise ModelError(f"{folder} has no tokeniser; it needs one of {', '.join(TOKENIZER_FILES)}")

    def fingerprint(self) -> str:
        """Changes whenever a file that packing reads does."""
        small = (path for kind in ("json", "jinja", "model", "txt") for path in self.folder.glob(f"*.{kind}"))
        states = [(path.name, path.stat()) for path in sorted({*small, *self._shards}) if path.exists()]
        summary = [(name, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for name, state in states]
        return hashlib.sha256(repr(summary).encode()).hexdigest()[:16]

    def end_ids(self) -> list[int]:
        """Every token that either config file says ends the text."""
        generation = self.folder / "generation_config.json"
        ids: set[int] = set()
        for config in (self.config, read_json(generation) if generation.exists() else {}):
            listed = config.get("eos_token_id")
            ids.update(id for id in (listed if isinstance(listed, list) else [listed]) if isinstance(id, int))
        return sorted(ids)

    def formats(self) -> dict[Tensor, str]:
        """Checks that each tensor is there and has its shape, and returns its float format."""
        shards = {shard: _open(shard) for shard in self._shards}
        formats = {}
        for tensor in tensors_of(self.spec):
            for piece in _pieces(tensor):
                source, name = self._source(piece)
                stored = shards[self._homes[name]].get_slice(name)
                shape = [piece.shape[0] * source.parts, *piece.shape[1:]]
                if _stacked(piece, source):
                    shape.insert(0, self.spec.routed_layers[piece.layer or 0].count)
                if stored.get_shape() != shape:
                    raise ModelError(
                        f"{name} has shape {stored.get_shape()}, but config.json implies {shape}"
                    )
                if stored.get_dtype() not in FLOAT_FORMATS:
                    raise ModelError(f"{name} is {stored.get_dtype()}; only F32, F16 and BF16 are supported")
                formats[tensor] = FLOAT_FORMATS[stored.get_dtype()]
        return formats

    def read(self, tensor: Tensor) -> list[NDArray[Any]]:
        """The tensor in its stored type. A gate_up comes as the gate and the up projection."""
        return [self._read(piece) for piece in _pieces(tensor)]

    def _read(self, tensor: Tensor) -> NDArray[Any]:
        source, name = self._source(tensor)
        rows = slice(source.part * tensor.shape[0], (source.part + 1) * tensor.shape[0])
        stored = _open(self._homes[name]).get_slice(name)
        return np.asarray(stored[tensor.expert, rows] if _stacked(tensor, source) else stored[rows])

    def _source(self, tensor: Tensor) -> tuple[Source, str]:
        source = self._family.TENSORS[tensor.role]
        name = source.name.format(layer=tensor.layer, expert=tensor.expert)
        if name not in self._homes:
            raise ModelError(f"{self.folder} lacks the tensor {name}; download the model again")
        return source, name

    def _find_shards(self) -> list[Path]:
        index = self.folder / "model.safetensors.index.json"
        if (self.folder / "model.safetensors").exists() or not index.exists():
            return [self.folder / "model.safetensors"]
        homes = read_json(index).get("weight_map")
        if not isinstance(homes, dict):
            raise ModelError(f"{index} has no weight_map; download it again")
        return sorted({self.folder / Path(str(name)).name for name in homes.values()})


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return content


def _pieces(tensor: Tensor) -> list[Tensor]:
    if tensor.role != "gate_up":
        return [tensor]
    return [
        replace(tensor, role=role, shape=(tensor.shape[0] // 2, tensor.shape[1])) for role in ("gate", "up")
    ]


def _stacked(tensor: Tensor, source: Source) -> bool:
    return tensor.expert is not None and "{expert}" not in source.name


def _open(shard: Path) -> Any:
    if not shard.is_file():
        raise ModelError(f"{shard} is missing; the model needs its weights as safetensors files")
    try:
        return safe_open(shard, framework="numpy")
    except OSError as error:
        raise ModelError(f"cannot read {shard}: {first_line(error)}") from None
    except SafetensorError as error:
        with shard.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise ModelError(f"{shard} is a Git LFS pointer, not weights; run `git lfs pull`") from None
        size = format_bytes(shard.stat().st_size)
        raise ModelError(f"{shard} ({size}) is cut short or damaged: {error}; download it again") from None
