import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.support.errors import relative_error

FORMATS = ["f32", "f16", "bf16", "q4", "q5", "q6", "q8"]
SHAPES = [(1, 1), (17, 63), (49, 576), (33, 384), (130, 1024)]
# The root-mean-square error that each format may leave in Gaussian weights. Covering groups of 32 with
# 2^bits even steps leaves 1.2 / (2^bits - 1); coarse steps and shifts may add a tenth.
WEIGHT_ERROR = {"f32": 0, "f16": 2**-11, "bf16": 2**-8} | {
    f"q{bits}": 1.32 / (2**bits - 1) for bits in (4, 5, 6, 8)
}
# A pair of inputs reaches about 4 deviations in 127 steps, and rounding leaves step / sqrt(12).
INPUT_ERROR = 0.011


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", SHAPES[1:])
def test_products_are_as_close_as_the_format_allows(ops, normal, format, shape):
    weights, values = normal(*shape), normal(29, shape[1])
    packed = ops.pack(weights, format)
    stored = ops.unpack(packed)
    assert relative_error(stored, weights) <= WEIGHT_ERROR[format]
    assert relative_error(ops.product(values, packed), values @ stored.T) < (
        INPUT_ERROR if "q" in format else 1e-6
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_a_row_is_the_same_in_any_batch_and_on_any_tier(ops, portable, normal, format, shape):
    weights, values = normal(*shape), normal(53, shape[1])
    packed = ops.pack(weights, format)
    assert_array_equal(packed.data, portable.pack(weights, format).data)
    expected = portable.product(values, packed)
    for count in (1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 53):
        assert_array_equal(ops.product(values[-count:], packed), expected[-count:])


@pytest.mark.parametrize("format", ["q4", "q5", "q6", "q8"])
def test_the_largest_codes_do_not_overflow_sixteen_bits(ops, format):
    # A single column rotates to values of one magnitude; these fill every quad with extreme codes.
    weights = np.concatenate([np.eye(256, dtype=np.float32)[:8], -np.eye(256, dtype=np.float32)[:8]])
    packed = ops.pack(weights, format)
    codes = packed.data.copy()
    span = (len(codes) - 32) // 4
    for start in range(32, len(codes), span):
        codes[start + 32 : start + span] = 255
    packed = type(packed)(codes, format, *weights.shape)
    values = ops.unpack(packed).astype(np.float32)  # rotate to one sign throughout
    assert relative_error(ops.product(values, packed), values @ ops.unpack(packed).T) < INPUT_ERROR


@pytest.mark.parametrize("format", ["q4", "q8"])
def test_outliers_and_zeros_quantise_cleanly(ops, normal, format):
    weights, values = normal(32, 512), normal(4, 512)
    weights[3], weights[4, 7], values[0], values[1, 9] = 0, 300, 0, 3000
    packed = ops.pack(weights, format)
    assert relative_error(ops.unpack(packed)[4], weights[4]) < WEIGHT_ERROR[format]
    product = ops.product(values, packed)
    assert_allclose(product[0], 0, atol=1e-20)
    assert_allclose(product[:, 3], 0, atol=1e-20)
    assert relative_error(product[1], ops.unpack(packed) @ values[1]) < INPUT_ERROR


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_spoils_its_own_row_only(ops, normal, bad):
    packed, values = ops.pack(normal(20, 100), "q4"), normal(3, 100)
    expected = ops.product(values, packed)
    values[1, 70] = bad
    product = ops.product(values, packed)
    assert not np.isfinite(product[1]).any()
    assert_array_equal(product[::2], expected[::2])


def test_matrices_lie_side_by_side_and_can_be_added(ops, normal):
    shapes = [(21, "q4"), (5, "q6"), (18, "q5"), (3, "bf16")]
    parts = [ops.pack(normal(rows, 70), format) for rows, format in shapes]
    values, before = normal(700, 70), normal(700, 47)
    out = before.copy()
    ops.linear(values, [ops.matrix(part) for part in parts], out, add_scaled=0.5)
    assert_array_equal(out, before + 0.5 * np.hstack([ops.product(values, part) for part in parts]))


@pytest.mark.parametrize("width", [1, 15, 108, 1024])
def test_rms_norm(ops, normal, width):
    values, weight, out = normal(9, width), normal(width), np.empty((9, width), np.float32)
    ops.rms_norm(values, weight, 1e-3, out)
    assert_allclose(out, values / np.sqrt((values**2).mean(1, keepdims=True) + 1e-3) * weight, rtol=1e-6)


def test_a_graph_reads_its_buffers_anew_and_checks_them(ops, normal):
    weights, tokens, out = normal(5, 8), np.zeros(1, np.int32), np.zeros((1, 8), np.float32)
    graph = ops.record(lambda: ops.embed(ops.matrix(ops.pack(weights, "f32")), tokens, 1.0, out))
    assert not out.any()
    tokens[0] = 3
    graph()
    assert_array_equal(out[0], weights[3])
    tokens[0] = 5
    with pytest.raises(IndexError, match="token 5"):
        graph()


@pytest.mark.parametrize(
    "values", [np.zeros((2, 9), np.float32), np.zeros((2, 8)), np.zeros((2, 16), np.float32)[:, ::2]]
)
def test_a_wrong_array_is_refused_by_name(ops, normal, values):
    with pytest.raises(ValueError, match="values must be a contiguous float32 array"):
        ops.product(values, ops.pack(normal(4, 8), "f32"))
