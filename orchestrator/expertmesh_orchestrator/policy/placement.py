"""Placing experts on workers."""

from expertmesh.core.errors import ConfigError
from expertmesh.core.placement import Placement
from expertmesh.core.spec import ModelSpec


def even_placement(spec: ModelSpec, workers: int) -> Placement:
    """Deals each layer's experts out in turn, for when nothing is known of their load."""
    layers = spec.routed_layers
    if not layers:
        return Placement(epoch=0, held=[])
    if workers > (most := max(routed.count for routed in layers.values())):
        raise ConfigError(f"expert_workers is {workers}, but the model has only {most} experts in a layer")
    # Each layer starts at another worker, so that remainders even out.
    held = [
        {
            layer: list(range((worker + layer) % workers, routed.count, workers))
            for layer, routed in layers.items()
        }
        for worker in range(workers)
    ]
    return Placement(epoch=0, held=held)
