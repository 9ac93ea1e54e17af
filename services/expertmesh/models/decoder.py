"""The config keys and tensor names that most decoder families share."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from expertmesh.core.errors import ModelError
from expertmesh.core.spec import FeedForward, GroupedAttention, Layer, ModelSpec, RmsNorm, Rotary
from expertmesh.models.tensors import Source

Size = Annotated[int, msgspec.Meta(ge=1, le=2**23)]
Positive = Annotated[float, msgspec.Meta(gt=0)]

DECODER_TENSORS = {
    "embedding": Source("model.embed_tokens.weight"),
    "attention_norm": Source("model.layers.{layer}.input_layernorm.weight"),
    "query": Source("model.layers.{layer}.self_attn.q_proj.weight"),
    "key": Source("model.layers.{layer}.self_attn.k_proj.weight"),
    "value": Source("model.layers.{layer}.self_attn.v_proj.weight"),
    "output": Source("model.layers.{layer}.self_attn.o_proj.weight"),
    "feed_forward_norm": Source("model.layers.{layer}.post_attention_layernorm.weight"),
    "final_norm": Source("model.norm.weight"),
    "head": Source("lm_head.weight"),
}


class RopeConfig(msgspec.Struct):
    rope_type: str | None = None
    type: str | None = None  # the older name
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size | None = None


class DecoderConfig(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[int, msgspec.Meta(ge=1, le=4096)]
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Annotated[int, msgspec.Meta(ge=1)] = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: RopeConfig | None = None
    rope_parameters: RopeConfig | None = None

    @classmethod
    def parse(cls, config: Mapping[str, Any]) -> Self:
        try:
            return msgspec.convert(config, cls)
        except msgspec.ValidationError as error:
            raise ModelError(f"config.json is invalid: {error}") from None

    def spec(self, feed_forward: FeedForward, attention_scale: float | None = None) -> ModelSpec:
        if self.hidden_act not in ("silu", "swish"):
            raise ModelError(f"the activation {self.hidden_act!r} is not supported; only silu is")
        if self.attention_bias or self.mlp_bias:
            raise ModelError("models with attention_bias or mlp_bias are not supported")
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads or self.num_attention_heads
        head_width = self.head_dim or self.hidden_size // heads
        if heads % kv_heads or head_width % 2 or not head_width:
            raise ModelError(
                f"config.json has {heads} heads of width {head_width} over {kv_heads} key-value heads; "
                "the heads must share those evenly, and have an even width"
            )
        scale = head_width**-0.5 if attention_scale is None else attention_scale
        layer = Layer(GroupedAttention(heads, kv_heads, head_width, scale), feed_forward)
        return ModelSpec(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            context=self.max_position_embeddings,
            layers=(layer,) * self.num_hidden_layers,
            norm=RmsNorm(self.rms_norm_eps),
            position=self._rotary(head_width),
            tied_head=self.tie_word_embeddings,
        )

    def _rotary(self, head_width: int) -> Rotary:
        rope = self.rope_scaling or self.rope_parameters or RopeConfig()
        frequencies = (rope.rope_theta or self.rope_theta) ** -(np.arange(0, head_width, 2) / head_width)
        match rope.rope_type or rope.type or "default":
            case "default":
                pass
            case "linear":
                frequencies /= rope.factor
            case "llama3":
                # Dimensions that turn often within the original context keep their speed; slow ones stretch.
                original = rope.original_max_position_embeddings or self.max_position_embeddings
                turns = frequencies * original / (2 * np.pi)
                frequencies *= np.interp(
                    turns, (rope.low_freq_factor, rope.high_freq_factor), (1 / rope.factor, 1)
                )
            case unknown:
                raise ModelError(
                    f"the rope type {unknown!r} is not supported; default, linear and llama3 are"
                )
        return Rotary(tuple(frequencies.tolist()))
