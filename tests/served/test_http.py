"""The stock OpenAI client against the actor topology."""

import http.client
import json
import shlex
import subprocess

import openai
import pytest

from expertmesh import SamplingParams
from tests.support.workload import random_tokens

HELLO = [{"role": "user", "content": "Hello"}]


def send(server, route, body=None, key="secret"):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key}"}
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    connection.request("GET" if body is None else "POST", route, data, headers)
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def chat(server, **options):
    return server.client.chat.completions.create(model=server.model, messages=HELLO, seed=3, **options)


def test_the_ready_message_has_a_request_that_works(server):
    command = server.log.strip().splitlines()[-1].replace("$EXPERTMESH_API_KEY", "secret")
    reply = json.loads(subprocess.run(shlex.split(command), capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]
    assert "secret" not in server.log


def test_a_chat_is_what_the_python_api_gives(server, llm):
    expected = llm.chat(HELLO, SamplingParams(max_tokens=25, seed=3, logprobs=2))
    reply = chat(
        server, max_completion_tokens=25, logprobs=True, top_logprobs=2, stop=None, extra_body={"odd": 1}
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [one.logprob for one in choice.logprobs.content] == [one.logprob for one in expected.logprobs]
    assert {len(one.top_logprobs) for one in choice.logprobs.content} == {2}
    assert (
        b"".join(bytes(one.bytes) for one in choice.logprobs.content).decode(errors="replace")
        == expected.text
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (expected.prompt_tokens, 25)


@pytest.mark.parametrize("max_tokens", range(1, 12))
def test_a_streamed_chat_equals_the_whole_one(server, max_tokens):
    whole = chat(server, max_tokens=max_tokens)
    *chunks, last = chat(server, max_tokens=max_tokens, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [choice.delta.role for choice in choices] == ["assistant"] + [None] * (max_tokens - 1)
    assert [choice.finish_reason for choice in choices] == [None] * (max_tokens - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_stop_string_is_never_streamed(server):
    whole = server.complete("The target", temperature=0, max_tokens=40).choices[0].text
    stop = whole[15:24]
    chunks = list(server.complete("The target", temperature=0, max_tokens=900, stop=stop, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole[: whole.index(stop)]
    assert chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_every_prompt_token_again_when_it_is_cached(server, max_tokens):
    prompts = [random_tokens(70, seed=1), random_tokens(3, seed=2), [9]]
    first, second = (
        server.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens, temperature=0)
        for _ in range(2)
    )
    assert first.choices == second.choices
    for prompt, choice in zip(prompts, first.choices, strict=True):
        scores = choice.logprobs
        assert len(scores.tokens) == len(scores.text_offset) == len(prompt) + max_tokens
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert [
            top[token] for token, top in zip(scores.tokens[1:], scores.top_logprobs[1:], strict=True)
        ] == (scores.token_logprobs[1:])


def test_usage_counts_cached_tokens(server):
    replies = [server.complete(random_tokens(100, seed=77), max_tokens=1) for _ in range(2)]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 96]


def test_models_and_tokenize(server, llm):
    (model,) = server.client.models.list()
    assert (model.id, model.max_model_len) == (server.model, 1024)
    assert send(server, "/tokenize", {"prompt": "a b"})[1]["tokens"] == llm.tokenizer.encode("a b")


@pytest.mark.parametrize("route", ["/v1/models", "/status", "/openapi.json", "/v1/completions", "/nowhere"])
def test_the_key_guards_all_but_health(server, route):
    assert send(server, route, key="wrong")[0] == 401
    assert send(server, "/health", key="wrong") == (200, {"status": "ok"})


BAD_REQUESTS = [
    ({"prompt": ""}, 400, "the prompt is empty"),
    ({"prompt": []}, 400, "the prompt is empty"),
    ({"prompt": ["fine", [1]]}, 400, "prompt"),
    ({"prompt": [1, 10**30]}, 400, "outside the vocabulary"),
    (
        {"prompt": [5] * 2000, "stream": True},
        400,
        "maximum context length is 1024 tokens, but the request needs 2000",
    ),
    ({"prompt": ["a"] * 9}, 400, "the most allowed is 8"),
    ({"prompt": "\ud800"}, 400, "prompt"),
    ({"prompt": "a", "temperature": float("nan")}, 400, "temperature"),
    ({"prompt": "a", "seed": 10**30}, 400, "seed"),
    ({"prompt": "a", "max_tokens": "many"}, 400, "max_tokens"),
    ({"prompt": "a", "n": 2}, 400, "n is not supported"),
    ({"prompt": "a", "response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
    ({"prompt": "a", "model": "other"}, 404, "'other' does not exist"),
    ({"prompt": [None] * 10**6}, 400, "prompt"),
    ({}, 400, "prompt: Field required"),
    (b"{", 400, "not valid JSON"),
    (b"[]", 400, "must be a JSON object"),
    (b"[" * 100_000, 400, "body"),
    (b" " * (9 * 2**20), 413, "larger than the limit"),
]


def test_bad_requests_are_refused_and_harm_no_stream(server):
    options = {"max_tokens": 1000, "temperature": 0}
    stream = server.complete("The target", stream=True, **options)
    for body, status, complaint in BAD_REQUESTS:
        code, reply = send(server, "/v1/completions", body)
        assert (code, complaint in reply["error"]["message"]) == (status, True), reply
    with pytest.raises(openai.BadRequestError, match="tools is not supported"):
        chat(server, tools=[{"type": "function", "function": {"name": "f"}}])
    text = "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.complete("The target", **options).choices[0].text
    assert "Traceback" not in server.log
