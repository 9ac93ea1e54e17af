"""Llama, and the models that share its architecture, such as SmolLM2."""

from collections.abc import Mapping
from typing import Any

from expertmesh.core.spec import GatedFeedForward, ModelSpec
from expertmesh.models.decoder import DECODER_TENSORS, DecoderConfig
from expertmesh.models.tensors import Source

TENSORS = DECODER_TENSORS | {
    "gate": Source("model.layers.{layer}.mlp.gate_proj.weight"),
    "up": Source("model.layers.{layer}.mlp.up_proj.weight"),
    "down": Source("model.layers.{layer}.mlp.down_proj.weight"),
}


def spec(config: Mapping[str, Any]) -> ModelSpec:
    llama = DecoderConfig.parse(config)
    return llama.spec(GatedFeedForward(llama.intermediate_size))
