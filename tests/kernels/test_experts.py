import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expertmesh.models.packing import interleave

EXPERTS, CHOSEN = 5, 3


class Layer:
    def __init__(self, ops, normal, format, width, inner, tokens):
        self.gates, self.ups = normal(2, EXPERTS, inner, width) / np.float32(width**0.5)
        self.downs = normal(EXPERTS, width, inner)
        self.packed = [
            (ops.pack(interleave(gate, up), format), ops.pack(down, format))
            for gate, up, down in zip(self.gates, self.ups, self.downs, strict=True)
        ]
        self.values = normal(tokens, width)
        self.experts, self.weights = (
            np.empty((tokens, CHOSEN), np.int32),
            np.empty((tokens, CHOSEN), np.float32),
        )
        ops.route(normal(tokens, EXPERTS), self.experts, self.weights)

    def run(self, ops, placement, rows=slice(None)):
        values, partials = self.values[rows], []
        for held in placement:
            kept = np.isin(range(EXPERTS), held)
            bank = ops.expert_bank(
                [pair if keep else None for pair, keep in zip(self.packed, kept, strict=True)]
            )
            experts = np.empty_like(self.experts[rows])
            ops.select_experts(self.experts[rows], kept, experts)
            partials.append(np.full(values.shape, np.nan))
            ops.mix_experts(bank, values, experts, self.weights[rows], partials[-1])
        hidden = np.zeros_like(values)
        ops.add_partials(partials, 0.5, hidden)
        return hidden

    def reference(self):
        gate, up = (np.einsum("eiw,tw->tei", x.astype(float), self.values) for x in (self.gates, self.ups))
        outputs = np.einsum("ewi,tei->tew", self.downs, gate / (1 + np.exp(-gate)) * up)
        return 0.5 * np.einsum(
            "tkw,tk->tw", np.take_along_axis(outputs, self.experts[..., None], 1), self.weights
        )


# Three products, each with the errors of its weights and its inputs: see test_products.py.
@pytest.mark.parametrize(("format", "error"), [("f32", 1e-6), ("bf16", 0.004), ("q8", 0.025), ("q4", 0.16)])
@pytest.mark.parametrize(("width", "inner", "tokens"), [(24, 7, 9), (108, 300, 40), (1100, 64, 90)])
def test_experts_are_right_and_the_same_wherever_they_are_placed(
    ops, portable, normal, format, error, width, inner, tokens
):
    layer = Layer(ops, normal, format, width, inner, tokens)
    expected = layer.run(portable, [range(EXPERTS)])
    assert np.linalg.norm(expected - layer.reference()) < error * np.linalg.norm(expected)
    for placement in ([range(EXPERTS)], [[4, 0], [1, 2, 3]], [[3], [], [2], [4], [1], [0]]):
        assert_array_equal(layer.run(ops, placement), expected)
        assert_array_equal(layer.run(ops, placement, rows=slice(2, 3)), expected[2:3])


def test_an_expert_that_is_placed_elsewhere_is_refused(ops, normal):
    layer = Layer(ops, normal, "f32", 8, 8, 20)
    bank = ops.expert_bank([*layer.packed[:-1], None])
    with pytest.raises(IndexError, match="expert 4 is not placed here"):
        ops.mix_experts(bank, layer.values, layer.experts, layer.weights, np.empty((20, 8)))


@pytest.mark.parametrize(("count", "chosen"), [(1, 1), (7, 7), (32, 8), (256, 20)])
def test_routing_takes_the_best_and_prefers_the_lower_of_equals(ops, normal, count, chosen):
    logits = normal(50, count).round(1)
    experts, weights = np.empty((50, chosen), np.int32), np.empty((50, chosen), np.float32)
    ops.route(logits, experts, weights)
    assert_array_equal(experts, np.argsort(-logits, kind="stable")[:, :chosen])
    best = np.exp(np.take_along_axis(logits, experts, 1))
    assert_allclose(weights, best / best.sum(1, keepdims=True), rtol=2e-6)
