"""A packed model: weights in the kernels' layout, mapped from disk. docs/packed-format.md describes it."""

import mmap
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from expertmesh.core.errors import ModelError, format_bytes
from expertmesh.core.host import available_memory
from expertmesh.core.ops import PackedMatrix
from expertmesh.core.segment import touch_pages
from expertmesh.models.families import family_of
from expertmesh.models.tensors import tensor_name

FORMAT_VERSION = 1
MANIFEST, WEIGHTS = "manifest.json", "weights.bin"


class Entry(msgspec.Struct, frozen=True, array_like=True):
    offset: int
    size: int
    format: str
    shape: tuple[int, ...]


class Versioned(msgspec.Struct):
    version: int


class Manifest(Versioned):
    precision: str
    config: dict[str, Any]  # the checkpoint's config.json
    end_ids: list[int]
    weight_bytes: int
    tensors: dict[str, Entry]


class PackedModel:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            text = (folder / MANIFEST).read_bytes()
            if (version := msgspec.json.decode(text, type=Versioned).version) != FORMAT_VERSION:
                raise ModelError(f"{folder} has packed format {version}; this release reads {FORMAT_VERSION}")
            self.manifest = msgspec.json.decode(text, type=Manifest)
            with (folder / WEIGHTS).open("rb") as file:
                self._memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        except (OSError, ValueError, msgspec.DecodeError) as error:
            raise ModelError(f"the packed model in {folder} is damaged: {error}") from None
        if len(self._memory) != self.manifest.weight_bytes:
            raise ModelError(
                f"{folder / WEIGHTS} is {format_bytes(len(self._memory))}, "
                f"but its manifest needs {format_bytes(self.manifest.weight_bytes)}"
            )
        with suppress(OSError):  # a kernel without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._fits_in_memory = self.manifest.weight_bytes < available_memory()
        self.spec = family_of(self.manifest.config).spec(self.manifest.config)

    def matrix(self, role: str, layer: int | None = None, expert: int | None = None) -> PackedMatrix:
        entry = self.manifest.tensors[tensor_name(role, layer, expert)]
        return PackedMatrix(self._map(entry), entry.format, *entry.shape)

    def feed_forward(self, layer: int, expert: int | None = None) -> tuple[PackedMatrix, PackedMatrix]:
        return self.matrix("gate_up", layer, expert), self.matrix("down", layer, expert)

    def vector(self, role: str, layer: int | None = None) -> NDArray[np.float32]:
        return self._map(self.manifest.tensors[tensor_name(role, layer)]).view(np.float32)

    def _map(self, entry: Entry) -> NDArray[np.uint8]:
        data = np.frombuffer(self._memory, np.uint8, entry.size, entry.offset)
        if self._fits_in_memory:
            touch_pages(data)
        return data
