"""Which expert workers hold which experts."""

from msgspec import Struct


class Placement(Struct, frozen=True):
    epoch: int  # a worker refuses calls that were routed by another epoch's placement
    held: list[dict[int, list[int]]]  # [worker][layer] -> experts; one on several workers is replicated

    def serving_worker(self, layer: int) -> dict[int, int]:
        """The worker that computes each expert of a layer: the first that holds it."""
        serving: dict[int, int] = {}
        for worker, layers in enumerate(self.held):
            for expert in layers.get(layer, ()):
                serving.setdefault(expert, worker)
        return serving
