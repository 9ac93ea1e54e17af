"""`generate` and `chat`, which run the model in this process."""

import sys
from contextlib import suppress

import msgspec

from expertmesh.cli.text import read_text
from expertmesh.core.config import EngineConfig
from expertmesh.core.errors import RequestError
from expertmesh.core.params import SamplingParams
from expertmesh.gateway.admission import Chat, Prompt
from expertmesh.llm import LLM


def generate(model: str, config: EngineConfig, prompt: str, raw: bool, params: SamplingParams) -> None:
    if prompt == "-":
        prompt = read_text(None)
    if not prompt:
        raise RequestError("the prompt is empty")
    llm = LLM(model, **msgspec.structs.asdict(config))
    as_chat = llm.tokenizer.has_chat_template and not raw
    _print_reply(llm, Chat([{"role": "user", "content": prompt}]) if as_chat else prompt, params, [])


def chat(model: str, config: EngineConfig, system: str | None, params: SamplingParams) -> None:
    import readline  # noqa: F401 (gives `input` editing and history)

    llm = LLM(model, **msgspec.structs.asdict(config))
    if not llm.tokenizer.has_chat_template:
        raise RequestError(f"{model} has no chat template; use `expertmesh generate`")
    opening = [{"role": "system", "content": system}] if system else []
    messages = opening
    print("/clear starts afresh, Ctrl-C interrupts a reply, Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := input("> ").strip()) == "/clear":
                messages = opening
            elif line:
                asked, pieces = [*messages, {"role": "user", "content": line}], list[str]()
                try:
                    with suppress(KeyboardInterrupt):
                        _print_reply(llm, Chat(asked), params, pieces)
                    messages = [*asked, {"role": "assistant", "content": "".join(pieces)}]
                except RequestError as error:
                    print(f"{error}; /clear starts afresh", file=sys.stderr)
    print()


def _print_reply(llm: LLM, prompt: Prompt, params: SamplingParams, pieces: list[str]) -> None:
    """Adds to `pieces` as it goes, so that an interrupted reply is not lost."""
    try:
        for part in llm.stream(prompt, params):
            pieces.append(part.text)
            print(part.text, end="", flush=True)
    finally:
        if pieces:
            print()
