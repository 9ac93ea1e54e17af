import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from expertmesh import _native
from expertmesh.core.kv_layout import blocks_for

SHAPES = [(1, 1, 2, 5), (6, 2, 18, 300), (4, 2, 64, 530), (28, 1, 80, 70)]  # heads, kv heads, width, tokens
HALF_NAN = 0x7E00


def attend(ops, qkv, heads, kv_heads, width, chunk, table=None):
    """Runs one sequence in chunks, through scattered blocks that start as NaN."""
    blocks = blocks_for(len(qkv))
    cache = np.full((blocks, kv_heads * _native.cached_head_size(width)), HALF_NAN, np.uint16)
    table = np.random.default_rng(chunk).permutation(blocks).astype(np.int32) if table is None else table
    out = np.empty((len(qkv), heads * width), np.float32)
    for start in range(0, len(qkv), chunk):
        rows = slice(start, start + chunk)
        positions = np.arange(len(qkv), dtype=np.int32)[rows]
        rotation = np.empty((len(positions), width), np.float32)
        ops.rotary(positions, frequencies(width), rotation)
        ops.attend(
            qkv[rows], rotation, positions, 0 * positions, table, cache, heads, kv_heads, 0.3, out[rows]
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
    weights = np.tril(np.exp(np.einsum("thd,shd->hts", rotate(queries), keys) * 0.3))
    return np.einsum("hts,shd->thd", weights / weights.sum(-1, keepdims=True), values).reshape(tokens, -1)


@pytest.mark.parametrize(("heads", "kv_heads", "width", "tokens"), SHAPES)
def test_attention_is_right_and_the_same_however_it_is_chunked(
    ops, portable, normal, heads, kv_heads, width, tokens
):
    qkv = normal(tokens, (heads + 2 * kv_heads) * width)
    whole = attend(portable, qkv, heads, kv_heads, width, chunk=tokens)
    # Keys and values of up to 4 are cached to 11 bits.
    assert_allclose(whole, reference(qkv, heads, kv_heads, width), atol=2 * 4 * 2**-11)
    for chunk in (1, 7, 100, tokens):
        assert_array_equal(attend(ops, qkv, heads, kv_heads, width, chunk), whole)


def test_values_beyond_a_half_saturate(ops, portable, normal):
    qkv = normal(40, 48) * np.float32(10.0) ** np.linspace(-9, 7, 48, dtype=np.float32)
    out = attend(ops, qkv, 1, 1, 16, chunk=40)
    assert np.isfinite(out).all()
    assert_array_equal(out, attend(portable, qkv, 1, 1, 16, chunk=1))


@pytest.mark.parametrize(
    ("table", "complaint"), [([0, 2], "block 2"), ([-1, 0], "block -1"), ([0], "position 39")]
)
def test_a_wrong_block_table_is_refused(ops, normal, table, complaint):
    with pytest.raises(IndexError, match=complaint):
        attend(ops, normal(40, 6), 1, 1, 2, chunk=40, table=np.array(table, np.int32))
