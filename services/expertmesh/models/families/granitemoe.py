"""IBM's Granite MoE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from expertmesh.core.errors import ModelError
from expertmesh.core.spec import GatedFeedForward, ModelSpec, RoutedExperts, SoftmaxRouter
from expertmesh.models.decoder import DECODER_TENSORS, DecoderConfig, Positive, Size
from expertmesh.models.tensors import Source

TENSORS = DECODER_TENSORS | {
    "router": Source("model.layers.{layer}.block_sparse_moe.router.layer.weight"),
    "gate": Source("model.layers.{layer}.block_sparse_moe.input_linear.weight", part=0, parts=2),
    "up": Source("model.layers.{layer}.block_sparse_moe.input_linear.weight", part=1, parts=2),
    "down": Source("model.layers.{layer}.block_sparse_moe.output_linear.weight"),
}


class GraniteMoeConfig(DecoderConfig, kw_only=True):
    num_local_experts: Size = 8
    num_experts_per_tok: Size = 2
    attention_multiplier: float = 1.0
    embedding_multiplier: float = 1.0
    residual_multiplier: float = 1.0
    logits_scaling: Positive = 1.0


def spec(config: Mapping[str, Any]) -> ModelSpec:
    granite = GraniteMoeConfig.parse(config)
    count, chosen = granite.num_local_experts, granite.num_experts_per_tok
    if chosen > count:
        raise ModelError(f"config.json chooses {chosen} experts for each token, but has only {count}")
    experts = RoutedExperts(count, GatedFeedForward(granite.intermediate_size), SoftmaxRouter(chosen))
    return replace(
        granite.spec(experts, attention_scale=granite.attention_multiplier),
        embedding_scale=granite.embedding_multiplier,
        residual_scale=granite.residual_multiplier,
        logit_scale=1 / granite.logits_scaling,
    )
