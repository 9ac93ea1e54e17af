"""Every family against transformers in float32."""

import json

import pytest
import torch

from expertmesh import LLM
from expertmesh.cli.bench.quality import compare
from tests.support import tiny
from tests.support.workload import random_tokens

WINDOWS = [random_tokens(600, seed=0)]
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
UNQUANTISED_KL = 0.001  # the 16-bit KV cache can tip a near tie between two experts


def mean_kl(folder, quantize=None):
    return compare(LLM(folder, quantize).logits, tiny.reference_logits(folder), WINDOWS).mean_kl


@pytest.mark.parametrize("family", ["moe", "dense"])
def test_each_precision_is_as_close_to_transformers_as_its_bits_allow(request, family):
    folder = request.getfixturevalue(family)
    original, int8, int4 = (mean_kl(folder, quantize) for quantize in (None, "int8", "int4"))
    unrelated = compare(LLM(folder).logits, lambda tokens: LLM(folder).logits(tokens[::-1]), WINDOWS).mean_kl
    assert original < UNQUANTISED_KL
    assert original < int8 < unrelated / 100
    assert int8 < int4 < unrelated / 5


@pytest.mark.parametrize(
    ("family", "dtype", "overrides"),
    [
        ("granitemoe", torch.bfloat16, {"tie_word_embeddings": False, "num_key_value_heads": 6}),
        ("llama", torch.float16, {"tie_word_embeddings": True, "head_dim": 40, "num_key_value_heads": 1}),
        ("llama", torch.bfloat16, {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e4, **LLAMA3}}),
    ],
)
def test_variants_match_transformers(tmp_path, family, dtype, overrides):
    assert mean_kl(tiny.build(tmp_path, family, dtype, **overrides)) < UNQUANTISED_KL


def test_the_older_spelling_of_rope_means_the_same(tmp_path):
    tiny.build(tmp_path, "llama", rope_parameters={"rope_type": "linear", "factor": 3.0, "rope_theta": 777.0})
    reference = tiny.reference_logits(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["rope_parameters"]
    config |= {"rope_theta": 777, "rope_scaling": {"type": "linear", "factor": 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert compare(LLM(tmp_path).logits, reference, WINDOWS).mean_kl < UNQUANTISED_KL
