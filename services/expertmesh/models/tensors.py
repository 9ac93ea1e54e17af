"""The tensors that a spec needs, by our names."""

from collections.abc import Iterator
from dataclasses import dataclass

from expertmesh.core.spec import GatedFeedForward, ModelSpec, RoutedExperts


@dataclass(frozen=True)
class Source:
    """A tensor of a checkpoint. For experts, a name without {expert} has them stacked on its first axis."""

    name: str
    part: int = 0  # which of `parts` equal runs of its rows
    parts: int = 1


@dataclass(frozen=True)
class Tensor:
    role: str
    shape: tuple[int, ...]
    layer: int | None = None
    expert: int | None = None

    @property
    def name(self) -> str:
        return tensor_name(self.role, self.layer, self.expert)


def tensor_name(role: str, layer: int | None = None, expert: int | None = None) -> str:
    return ".".join(str(part) for part in (layer, expert, role) if part is not None)


def tensors_of(spec: ModelSpec) -> Iterator[Tensor]:
    """In the order in which a step reads them."""
    width = spec.width

    def feed_forward(gated: GatedFeedForward, layer: int, expert: int | None = None) -> Iterator[Tensor]:
        yield Tensor("gate_up", (2 * gated.inner_width, width), layer, expert)
        yield Tensor("down", (width, gated.inner_width), layer, expert)

    yield Tensor("embedding", (spec.vocabulary, width))
    for index, layer in enumerate(spec.layers):
        queries = layer.attention.heads * layer.attention.head_width
        keys = layer.attention.kv_heads * layer.attention.head_width
        yield Tensor("attention_norm", (width,), index)
        yield Tensor("query", (queries, width), index)
        yield Tensor("key", (keys, width), index)
        yield Tensor("value", (keys, width), index)
        yield Tensor("output", (width, queries), index)
        yield Tensor("feed_forward_norm", (width,), index)
        match layer.feed_forward:
            case GatedFeedForward() as dense:
                yield from feed_forward(dense, index)
            case RoutedExperts(count, expert):
                yield Tensor("router", (count, width), index)
                for number in range(count):
                    yield from feed_forward(expert, index, number)
    yield Tensor("final_norm", (width,))
    if not spec.tied_head:
        yield Tensor("head", (spec.vocabulary, width))
