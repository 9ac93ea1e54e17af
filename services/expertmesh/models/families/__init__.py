"""Model families. Each module here is named after its `model_type`, and is a `Family`."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import Any, Protocol, cast

from expertmesh.core.errors import ModelError
from expertmesh.core.spec import ModelSpec
from expertmesh.models.tensors import Source


class Family(Protocol):
    TENSORS: Mapping[str, Source]
    """Where the checkpoint keeps each of our tensors."""

    def spec(self, config: Mapping[str, Any]) -> ModelSpec:
        """Reads config.json, and refuses what the forward pass would get wrong."""


def family_of(config: Mapping[str, Any]) -> Family:
    supported = sorted(module.name for module in pkgutil.iter_modules(__path__))
    model_type = config.get("model_type")
    if model_type not in supported:
        raise ModelError(
            f"the architecture {model_type!r} is not supported; these are: {', '.join(supported)}"
        )
    if "quantization_config" in config:
        raise ModelError("quantised checkpoints are not supported; use the original one with --quantize")
    return cast(Family, import_module(f"{__name__}.{model_type}"))
