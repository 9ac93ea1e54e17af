"""Writes a checkpoint in the packed format, one tensor or expert at a time."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from expertmesh import _native
from expertmesh.core.config import Precision
from expertmesh.core.errors import HostError, ModelError, format_bytes
from expertmesh.models.checkpoint import Checkpoint
from expertmesh.models.precision import format_for
from expertmesh.models.store import FORMAT_VERSION, MANIFEST, WEIGHTS, Entry, Manifest
from expertmesh.models.tensors import Tensor
from expertmesh.models.vocabulary import export_vocabulary

Quantizer: TypeAlias = Callable[[NDArray[np.float32], _native.Format], NDArray[np.uint8]]

PANEL = _native.PANEL_ROWS
ROWS_AT_ONCE = 256 * PANEL
ALIGNMENT = 64
FLOAT_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def pack(checkpoint: Checkpoint, precision: Precision | None, quantize: Quantizer, folder: Path) -> None:
    formats = checkpoint.formats()
    entries, size = _lay_out(formats, precision)
    if (free := shutil.disk_usage(folder).free) < size:
        raise HostError(
            f"packing needs {format_bytes(size)} in {folder.parent}, but {format_bytes(free)} is free; "
            "make room, or set EXPERTMESH_CACHE to another folder"
        )
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=console) as progress, (folder / WEIGHTS).open("wb") as file:
        task = progress.add_task("Packing weights", total=sum(entry.size for entry in entries.values()))
        export_vocabulary(checkpoint.folder, folder)
        for tensor, entry in entries.items():
            file.seek(entry.offset)
            for part in _encode(checkpoint, tensor, entry.format, quantize):
                progress.advance(task, file.write(part.view(np.uint8).data))
        file.truncate(size)
    manifest = Manifest(
        version=FORMAT_VERSION,
        precision=precision or max(FLOAT_TYPES, key=list(formats.values()).count),
        config=checkpoint.config,
        end_ids=checkpoint.end_ids(),
        weight_bytes=size,
        tensors={tensor.name: entry for tensor, entry in entries.items()},
    )
    (folder / MANIFEST).write_bytes(msgspec.json.encode(manifest))
    for path in folder.iterdir():
        with path.open("rb") as written:
            os.fsync(written)


def pack_matrix(rows: NDArray[Any], format: str, quantize: Quantizer) -> NDArray[Any]:
    if format not in FLOAT_TYPES:
        return quantize(np.ascontiguousarray(rows, np.float32), _native.Format[format])
    return _panels(rows.astype(FLOAT_TYPES[format], copy=False)).transpose(0, 2, 1).ravel()


def interleave(gate: NDArray[Any], up: NDArray[Any]) -> NDArray[Any]:
    """Alternates panels, so that one pass over the weights gives both factors of an activation."""
    return np.stack([_panels(gate), _panels(up)], axis=1).reshape(-1, gate.shape[1])


def _panels(rows: NDArray[Any]) -> NDArray[Any]:  # [panels, PANEL, columns]
    if missing := -len(rows) % PANEL:
        rows = np.concatenate([rows, np.zeros((missing, rows.shape[1]), rows.dtype)])
    return rows.reshape(-1, PANEL, rows.shape[1])


def _lay_out(formats: dict[Tensor, str], precision: Precision | None) -> tuple[dict[Tensor, Entry], int]:
    entries, offset = {}, 0
    for tensor, stored in formats.items():
        format, shape = format_for(tensor, stored, precision), tensor.shape
        if tensor.role == "gate_up":
            shape = (shape[0] + -shape[0] % (2 * PANEL), shape[1])
        size = 4 * shape[0] if len(shape) == 1 else _native.packed_bytes(_native.Format[format], *shape)
        entries[tensor] = Entry(offset, size, format, shape)
        offset += size + -size % ALIGNMENT
    return entries, offset


def _encode(
    checkpoint: Checkpoint, tensor: Tensor, format: str, quantize: Quantizer
) -> Iterator[NDArray[Any]]:
    pieces = checkpoint.read(tensor)
    values = interleave(*pieces) if tensor.role == "gate_up" else pieces[0]
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = values[start : start + ROWS_AT_ONCE]
        floats = rows.astype(np.float32)
        if not np.isfinite(floats).all():
            raise ModelError(f"the tensor {tensor.name} holds NaN or infinity; download the model again")
        if rows.ndim == 1:
            yield floats
        else:
            yield pack_matrix(rows if format in FLOAT_TYPES else floats, format, quantize)
