"""Requests whose answers must never change, whatever runs them."""

import random

from expertmesh import SamplingParams


def random_tokens(count, seed, vocabulary=400):
    return random.Random(seed).choices(range(2, vocabulary), k=count)


# The lengths lie around the edges of a KV block and of an attention segment; two prompts share a prefix.
PROMPTS = [random_tokens(length, seed=length) for length in (1, 31, 33, 250, 530)]
PROMPTS.append(PROMPTS[3][:200] + random_tokens(20, seed=0))
OPTIONS = [
    {"temperature": 0},
    {"seed": 1, "echo": True},
    {"seed": 2, "top_k": 20},
    {"seed": 3, "top_p": 0.8, "temperature": 1.3},
    {"temperature": 0, "echo": True},
    {"seed": 4},
]
OPTIONS = [{"max_tokens": 40, "logprobs": 3, "ignore_eos": True} | options for options in OPTIONS]
PARAMS = [SamplingParams(**options) for options in OPTIONS]


def answer(completion):
    return completion.token_ids, [(score.logprob, score.alternatives) for score in completion.logprobs]


def alone(llm):
    return [answer(llm.generate(prompt, params)[0]) for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def together(llm):
    return [answer(completion) for completion in llm.generate(PROMPTS, PARAMS)]
