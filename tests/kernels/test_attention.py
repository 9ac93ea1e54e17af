import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expertmesh import _native
from expertmesh.core.kv_layout import blocks_for
from tests.support.errors import relative_error

# heads, kv heads, width, tokens
SHAPES = [(1, 1, 2, 5), (6, 2, 18, 300), (4, 2, 64, 530), (28, 1, 80, 70), (3, 1, 128, 800)]
# Rounding leaves step / sqrt(12). A head reaches about 3 deviations in 8191 or 127 steps; errors in the
# values, the scores and the weights add up to less than three times that.
STEPS = {16: 8191, 8: 127}
ERROR = {bits: 3 * 3 / steps / 12**0.5 for bits, steps in STEPS.items()}


def attend(ops, qkv, heads, kv_heads, width, chunk, bits=16, table=None):
    """Runs one sequence in chunks, through scattered blocks that start with NaN scales."""
    blocks = blocks_for(len(qkv))
    cache = np.full((blocks, kv_heads * _native.cached_head_bytes(width, bits)), 255, np.uint8)
    table = np.random.default_rng(chunk).permutation(blocks).astype(np.int32) if table is None else table
    out = np.empty((len(qkv), heads * width), np.float32)
    for start in range(0, len(qkv), chunk):
        rows = slice(start, start + chunk)
        positions = np.arange(len(qkv), dtype=np.int32)[rows]
        rotation = np.empty((len(positions), width), np.float32)
        ops.rotary(positions, frequencies(width), rotation)
        ops.attend(
            qkv[rows],
            rotation,
            positions,
            0 * positions,
            table,
            cache,
            bits,
            heads,
            kv_heads,
            width**-0.5,
            out[rows],
        )
    return out


def frequencies(width):
    return (1000.0 ** -np.linspace(0, 1, width // 2)).astype(np.float32)


def reference(qkv, heads, kv_heads, width):
    tokens = len(qkv)
    queries, keys, values = np.split(qkv.reshape(tokens, -1, width), [heads, heads + kv_heads], axis=1)
    turn = np.exp(1j * (np.arange(tokens, dtype=np.float32)[:, None] * frequencies(width)).astype(float))[
        :, None
    ]

    def rotate(x):
        turned = (x[..., : width // 2] + 1j * x[..., width // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], axis=-1)

    keys, values = (np.repeat(x, heads // kv_heads, axis=1) for x in (rotate(keys), values))
    weights = np.tril(np.exp(np.einsum("thd,shd->hts", rotate(queries), keys) * width**-0.5))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), values).reshape(tokens, -1)


@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize(("heads", "kv_heads", "width", "tokens"), SHAPES)
def test_attention_is_right_and_the_same_however_it_is_chunked(
    ops, portable, normal, heads, kv_heads, width, tokens, bits
):
    qkv = normal(tokens, (heads + 2 * kv_heads) * width)
    whole = attend(portable, qkv, heads, kv_heads, width, tokens, bits)
    assert relative_error(whole, reference(qkv, heads, kv_heads, width)) < ERROR[bits]
    for chunk in (1, 7, 100, tokens):
        assert_array_equal(attend(ops, qkv, heads, kv_heads, width, chunk, bits), whole)


@pytest.mark.parametrize("bits", [16, 8])
def test_the_largest_sums_fit_in_32_bits(ops, bits):
    # Equal weights of 1023 steps or more, which all round one way, on values of the largest code.
    qkv = np.tile(np.repeat(np.float32([0, 1, -STEPS[bits]]), 128), (256, 1))
    assert_allclose(attend(ops, qkv, 1, 1, 128, 256, bits), -STEPS[bits], rtol=0.5 / 1023)
    # A query that lies along its key.
    qkv = np.ones((2, 3 * 128), np.float32)
    qkv[0, 128:] = 0
    assert relative_error(attend(ops, qkv, 1, 1, 128, 2, bits), reference(qkv, 1, 1, 128)) < ERROR[bits]
    qkv[1] = 1e13
    assert_allclose(attend(ops, qkv, 1, 1, 128, 2, bits)[1], 1e13, rtol=1 / STEPS[bits])


def test_eight_bits_bear_a_key_with_one_large_dimension(ops, normal):
    qkv = normal(200, 3 * 64)
    qkv[:, 64 + 31] += 16  # unspread, it would leave the other dimensions a sixth of their steps
    assert relative_error(attend(ops, qkv, 1, 1, 64, 200, 8), reference(qkv, 1, 1, 64)) < 0.75 * ERROR[8]


def test_a_sink_with_a_small_value_leaves_the_others_their_precision(ops, normal):
    qkv = normal(250, 3 * 64)
    qkv[:, 31], qkv[0, 64 + 31] = 8, 9  # the first position takes most of every query's weight
    qkv[0, 128:] *= 1e-3
    assert relative_error(attend(ops, qkv, 1, 1, 64, 250), reference(qkv, 1, 1, 64)) < ERROR[16]


@pytest.mark.parametrize("bits", [16, 8])
def test_extreme_numbers_stay_finite(ops, portable, normal, bits):
    qkv = normal(40, 48) * np.float32(10.0) ** np.linspace(-30, 30, 40, dtype=np.float32)[:, None]
    out = attend(ops, qkv, 1, 1, 16, 40, bits)
    assert np.isfinite(out).all()
    assert_array_equal(out, attend(portable, qkv, 1, 1, 16, 1, bits))
    assert_allclose(abs(attend(ops, qkv[-1:], 1, 1, 16, 1, bits)), 2.0**48, rtol=1 / STEPS[bits])


def test_a_query_that_is_not_a_number_spoils_its_own_result_only(ops, normal):
    qkv = normal(300, 48)
    expected = attend(ops, qkv, 1, 1, 16, 300)
    qkv[280, 5] = expected[280] = np.nan
    assert_array_equal(attend(ops, qkv, 1, 1, 16, 300), expected)


@pytest.mark.parametrize(
    ("table", "complaint"), [([0, 2], "block 2"), ([-1, 0], "block -1"), ([0], "position 39")]
)
def test_a_wrong_block_table_is_refused(ops, normal, table, complaint):
    with pytest.raises(IndexError, match=complaint):
        attend(ops, normal(40, 6), 1, 1, 2, chunk=40, table=np.array(table, np.int32))
