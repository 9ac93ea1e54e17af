"""The two reference models, against transformers and through the stock client."""

import functools

import pytest
from transformers import AutoTokenizer

from expertmesh import LLM, SamplingParams
from expertmesh.cli.bench.commands import sample_text
from expertmesh.cli.bench.quality import compare
from tests.support.server import Server
from tests.support.tiny import reference_logits
from tests.support.workload import OPTIONS, PROMPTS, together

pytestmark = [pytest.mark.real, pytest.mark.timeout(1800)]

GRANITE, SMOL = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
MOST_KL = {None: 0.001, "int8": 0.005, "int4": 0.1}


@pytest.mark.parametrize("model", [GRANITE, SMOL])
def test_logits_match_transformers(model):
    text = sample_text(None)[:30_000]
    tokens = LLM(model).tokenizer.encode(text)
    assert tokens == AutoTokenizer.from_pretrained(model).encode(text)
    windows = [tokens[start : start + 512] for start in range(0, 2048, 512)]
    reference = functools.cache(reference_logits(model))
    for precision, most in MOST_KL.items():
        quality = compare(LLM(model, precision).logits, lambda window: reference(tuple(window)), windows)
        print(f"\n{model} {precision or 'unquantised'}: {quality}")
        assert quality.mean_kl <= most
    quality = compare(LLM(model, quantize_kv="int8").logits, lambda window: reference(tuple(window)), windows)
    print(f"\n{model} with an 8-bit KV cache: {quality}")
    assert quality.mean_kl <= MOST_KL["int8"]


@pytest.mark.parametrize(("model", "precision", "workers"), [(GRANITE, "int4", 2), (SMOL, None, 1)])
def test_the_served_model_is_sensible_and_equals_the_in_process_one(model, precision, workers):
    llm = LLM(model, precision, prefill_chunk=100, threads=1)
    with Server(
        model, "--expert-workers", workers, *(["--quantize", precision] if precision else [])
    ) as server:
        reply = server.ready().client.chat.completions.create(model=model, messages=QUESTION, temperature=0)
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        assert reply.choices[0].message.content == llm.chat(QUESTION, SamplingParams(temperature=0)).text
        template = AutoTokenizer.from_pretrained(model).apply_chat_template(
            QUESTION, add_generation_prompt=True
        )
        assert reply.usage.prompt_tokens == len(template["input_ids"])
        assert server.answers(PROMPTS, OPTIONS) == together(llm)
