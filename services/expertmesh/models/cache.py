"""The folder of packed models. A model is packed once, and again only when its source changes."""

import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from expertmesh.core.config import Precision
from expertmesh.core.errors import HostError, ModelError
from expertmesh.models.checkpoint import Checkpoint
from expertmesh.models.packing import Quantizer, pack
from expertmesh.models.store import FORMAT_VERSION, PackedModel


def cache_folder() -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("EXPERTMESH_CACHE") or caches / "expertmesh").expanduser().absolute()


def packed_model(checkpoint: Checkpoint, precision: Precision | None, quantize: Quantizer) -> PackedModel:
    source = hashlib.sha256(os.fsencode(checkpoint.folder)).hexdigest()[:16]
    home = (
        cache_folder()
        / f"{checkpoint.config['model_type']}-{source}-{precision or 'original'}-v{FORMAT_VERSION}"
    )
    fingerprint = checkpoint.fingerprint()
    folder = home / fingerprint
    with suppress(ModelError):
        return PackedModel(folder)
    try:
        home.mkdir(parents=True, exist_ok=True)
        with (home / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(ModelError):
                return PackedModel(folder)  # another process packed it while we waited
            # Stale, damaged or half-written. A server that has mapped one keeps its weights.
            for leftover in filter(Path.is_dir, home.iterdir()):
                shutil.rmtree(leftover)
            partial = home / "partial"
            partial.mkdir()
            try:
                pack(checkpoint, precision, quantize, partial)
                if checkpoint.fingerprint() != fingerprint:
                    raise ModelError(f"{checkpoint.folder} changed while it was being packed; try again")
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise HostError(
            f"cannot write the packed model in {home}: {error.strerror}; "
            "make room there, or set EXPERTMESH_CACHE to another folder"
        ) from None
    return PackedModel(folder)
