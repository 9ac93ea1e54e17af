"""Tokens and log probabilities are identical to the last bit, however they were computed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from expertmesh import LLM, _native
from expertmesh.core.host import core_budget
from tests.support.workload import PARAMS, PROMPTS, alone, answer, together


@pytest.fixture(
    scope="module",
    params=[
        ("moe", None, None),
        ("moe", "int8", None),
        ("moe", "int4", None),
        ("moe", "int4", "int8"),
        ("dense", None, None),
        ("dense", "int4", None),
    ],
    ids=str,
)
def load(request):
    family, weights, cache = request.param
    folder = request.getfixturevalue(family)
    return lambda **options: LLM(folder, weights, quantize_kv=cache, **options)


@pytest.fixture(scope="module")
def expected(load):
    return alone(load(threads=1, prefix_cache=False, prefill_chunk=1024))


def test_in_a_batch(load, expected):
    assert (
        together(load(threads=1, prefix_cache=False, prefill_chunk=1024, shared_prefill_chunk=1024))
        == expected
    )


@pytest.mark.parametrize("chunk", [1, 7, 100])
def test_chunked(load, expected, chunk):
    assert together(load(prefix_cache=False, prefill_chunk=chunk)) == expected


def test_from_the_prefix_cache(load, expected):
    llm = load()
    assert alone(llm) == expected
    completions = llm.generate(PROMPTS, PARAMS)
    # A prompt that is scored needs all its logits, so it is always computed.
    assert [one.cached_tokens for one in completions] == [0, 0, 32, 224, 0, 192]
    assert list(map(answer, completions)) == expected


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_preempted(load, expected, prefix_cache):
    llm = load(kv_cache_tokens=576, prefix_cache=prefix_cache)
    assert together(llm) == expected
    assert llm.engine.scheduler.preemptions > 0
    assert llm.kv_cache.in_use == 0


def test_on_two_threads(load, expected):
    assert len(core_budget(2)) == 2
    assert together(load(threads=2)) == expected


@pytest.mark.parametrize("tier", _native.tiers())
def test_on_each_tier(load, expected, tier, monkeypatch):
    monkeypatch.setenv("EXPERTMESH_KERNELS", tier)
    assert together(load()) == expected


def test_called_from_several_threads(load, expected):
    llm = load()
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        assert [answer(one) for (one,) in pool.map(llm.generate, PROMPTS, PARAMS)] == expected
