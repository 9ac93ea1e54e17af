import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from transformers import AutoTokenizer

from expertmesh import LLM, SamplingParams
from expertmesh.core.errors import ConfigError, RequestError

GREEDY = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def complete(llm, prompt="The target", **options):
    return llm.generate(prompt, SamplingParams(**GREEDY | options))[0]


def prompt_ids(llm, messages):
    scored = llm.chat(messages, SamplingParams(max_tokens=0, echo=True, logprobs=0))
    return [score.token for score in scored.logprobs]


def test_a_chat_has_the_ids_of_apply_chat_template(llm, moe):
    expected = AutoTokenizer.from_pretrained(moe).apply_chat_template(HELLO, add_generation_prompt=True)[
        "input_ids"
    ]
    assert expected.count(0) == 1
    assert prompt_ids(llm, HELLO) == expected
    spelled_otherwise = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hello"}]},
    ]
    assert prompt_ids(llm, spelled_otherwise) == expected


def test_text_gets_its_bos_and_ids_get_nothing(llm):
    assert complete(llm, "a").prompt_tokens == 2
    assert complete(llm, [66]).prompt_tokens == complete(llm, np.array([66])).prompt_tokens == 1


def test_a_stop_string_ends_the_text_before_it_and_frees_the_request(llm):
    whole = complete(llm).text
    stop = whole[20:27]
    stopped = complete(llm, stop=["never", stop], max_tokens=900)
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert not llm.engine.busy
    assert complete(llm, stop=whole[-3:] + "never").text == whole


def test_any_listed_end_id_stops_unless_ignored(llm, moe, tmp_path):
    tokens = complete(llm).token_ids
    folder = shutil.copytree(moe, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, tokens[9]]}))
    other = LLM(folder)
    ended = complete(other, ignore_eos=False)
    assert (ended.token_ids, ended.finish_reason) == (tokens[: tokens.index(tokens[9]) + 1], "stop")
    assert complete(other).token_ids == tokens


def test_echo_scores_the_prompt_as_the_logits_do(llm):
    prompt = "The target is évalué once."
    scored = complete(llm, prompt, echo=True, logprobs=1, max_tokens=0)
    tokens, logits = llm.tokenizer.encode(prompt), llm.logits(prompt).astype(float)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[range(len(tokens) - 1), tokens[1:]]
    assert (scored.text, scored.token_ids, scored.logprobs[0].logprob) == (prompt, [], None)
    np.testing.assert_allclose([score.logprob for score in scored.logprobs[1:]], expected, atol=1e-5)
    assert [score.offset for score in scored.logprobs[:2]] == [0, 0]
    assert scored.logprobs[-1].offset == len(prompt) - 1


def test_closing_a_stream_frees_its_blocks_and_the_callers_cores(llm):
    allowed = os.sched_getaffinity(0)
    stream = llm.stream("The target", SamplingParams(ignore_eos=True))
    next(stream)
    assert llm.kv_cache.in_use == 1
    assert os.sched_getaffinity(0) == allowed
    stream.close()
    assert (llm.kv_cache.in_use, llm.engine.busy) == (0, False)


def test_extreme_parameters_have_their_plain_meaning(llm):
    assert complete(llm, temperature=1e-40).token_ids == complete(llm).token_ids
    unfiltered = complete(llm, temperature=1, seed=0).token_ids
    assert unfiltered != complete(llm, temperature=1).token_ids
    for top_k in (-1, 0, 2**40):
        assert complete(llm, temperature=1, seed=0, top_k=top_k).token_ids == unfiltered
    assert len(complete(llm, [5] * 1000, max_tokens=None).token_ids) == 24


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [[]]}, "the prompt is empty"),
        ({"prompt": [5, 403]}, "token id 403 is outside the vocabulary of 403"),
        ({"prompt": [5, -1]}, "token id -1"),
        ({"prompt": [5, 1.5]}, "a list of token ids"),
        ({"prompt": "\ud800"}, "lone surrogate"),
        ({"prompt": [5] * 1000}, "maximum context length is 1024 tokens, but the request needs 1030"),
        ({"prompt": [5] * 1024, "max_tokens": None}, "maximum context length is 1024"),
        ({"prompt": "x" * 10**7}, "maximum context length is 1024 tokens, but the request needs at least"),
        ({"temperature": float("nan")}, "temperature must be a number from 0 to 100, not nan"),
        ({"seed": 10**30}, "seed must be an integer"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"logprobs": 21}, "logprobs must be an integer from 0 to 20"),
        ({"stop": [""]}, "stop string"),
    ],
)
def test_a_bad_request_is_refused_before_it_is_scheduled(llm, options, complaint):
    with pytest.raises(RequestError, match=complaint):
        complete(llm, **options)
    assert not llm.engine.busy


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "messages is empty"),
        (HELLO[::-1], "the chat template refused the messages: system must come first"),
        ([{"role": "narrator", "content": "x"}], "not 'narrator'"),
        ([{"role": "user"}], "content must be a string"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "'image_url' is not supported"),
    ],
)
def test_a_bad_chat_is_refused(llm, messages, complaint):
    with pytest.raises(RequestError, match=complaint):
        llm.chat(messages)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"quantize": "int3"}, "quantize is 'int3'"), ({"thread": 1}, "thread"), ({"threads": 9999}, "only")],
)
def test_a_bad_option_is_named(moe, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        LLM(moe, **options)


def test_a_stream_that_is_collected_in_the_middle_of_a_step_harms_no_other(llm, monkeypatch):
    expected, schedule = complete(llm), llm.engine.scheduler.schedule
    abandoned = [llm.stream("Other", SamplingParams(ignore_eos=True))]
    next(abandoned[0])
    monkeypatch.setattr(llm.engine.scheduler, "schedule", lambda: (schedule(), abandoned.clear())[0])
    assert complete(llm) == expected
    assert (llm.kv_cache.in_use, llm.engine.busy) == (0, False)


FORK_AND_EXIT = """
import os, sys, threading, time
from expertmesh import LLM, ExpertmeshError
llm = LLM(sys.argv[1])
if os.fork() == 0:
    try:
        llm.generate("a")
    except ExpertmeshError as error:
        print(error)
    del llm
    sys.exit()
assert os.wait()[1] == 0
threading.Thread(target=llm.generate, args=(["a"] * 999,), daemon=True).start()
time.sleep(0.5)
"""


@pytest.mark.usefixtures("llm")
def test_a_fork_is_refused_and_a_busy_daemon_thread_does_not_spoil_the_exit(moe):
    result = subprocess.run(
        [sys.executable, "-c", FORK_AND_EXIT, moe], capture_output=True, text=True, timeout=60
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "create the LLM after the fork" in result.stdout
