"""A model's architecture as data. The forward pass reads this and knows no model family."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class RmsNorm:
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    """Rotates dimension i of a head with dimension i + half, by position times frequencies[i]."""

    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class GroupedAttention:
    heads: int
    kv_heads: int
    head_width: int
    scale: float


@dataclass(frozen=True)
class SoftmaxRouter:
    """Takes the `chosen` largest logits and weighs them by a softmax over those alone."""

    chosen: int


@dataclass(frozen=True)
class GatedFeedForward:
    """down(silu(gate(x)) * up(x))"""

    inner_width: int


@dataclass(frozen=True)
class RoutedExperts:
    count: int
    expert: GatedFeedForward
    router: SoftmaxRouter


FeedForward: TypeAlias = GatedFeedForward | RoutedExperts


@dataclass(frozen=True)
class Layer:
    attention: GroupedAttention
    feed_forward: FeedForward


@dataclass(frozen=True)
class ModelSpec:
    vocabulary: int
    width: int
    context: int
    layers: tuple[Layer, ...]
    norm: RmsNorm
    position: Rotary
    tied_head: bool
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0

    @property
    def routed_layers(self) -> dict[int, RoutedExperts]:
        return {
            index: layer.feed_forward
            for index, layer in enumerate(self.layers)
            if isinstance(layer.feed_forward, RoutedExperts)
        }
