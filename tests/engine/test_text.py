import random

import pytest
from tokenizers import Tokenizer, decoders, models

from expertmesh.gateway.text import Detokenizer, StopScanner


@pytest.fixture(scope="module")
def sentencepiece():
    """Drops a text's first space, and spells rare characters as bytes."""
    pieces = ["▁the", "▁", "a", "▁é", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return tokenizer


def streamed(decode, tokens, before=()):
    text = Detokenizer(decode, before)
    return "".join(map(text.push, tokens)) + text.flush()


@pytest.mark.parametrize("seed", range(30))
def test_any_bytes_stream_to_the_text_of_the_whole(llm, seed):
    rng = random.Random(seed)
    tokens = []
    for _ in range(20):
        tokens += rng.choice(
            [llm.tokenizer.encode("é日本 🙂")[: rng.randint(1, 16)], rng.choices(range(403), k=3)]
        )
    assert streamed(llm.tokenizer.decode, tokens) == llm.tokenizer.decode(tokens)


@pytest.mark.parametrize("seed", range(30))
def test_sentencepiece_keeps_its_spaces_and_its_byte_runs(sentencepiece, seed):
    rng = random.Random(seed)
    words = [[0], [1], [2], [3], *([4 + byte for byte in character.encode()] for character in "\n日🙂")]
    prompt, tokens = ([token for word in rng.choices(words, k=count) for token in word] for count in (5, 40))
    decode = sentencepiece.decode
    assert decode(prompt) + streamed(decode, tokens, before=prompt) == decode(prompt + tokens)


@pytest.mark.parametrize("piece", ["text ", "\ufffd", "</s>"])
def test_the_cost_of_a_token_does_not_grow_with_the_text(llm, piece):
    lengths = []

    def decode(tokens):
        lengths.append(len(tokens))
        return llm.tokenizer.decode(tokens)

    streamed(decode, llm.tokenizer.encode("a" + piece * 300))
    assert max(lengths) < 40


@pytest.mark.parametrize(
    ("pieces", "given", "stopped"),
    [
        (["one E", "N", "D two"], ["one ", "", ""], True),
        (["one E", "N", "T E"], ["one ", "", "ENT ", "E"], False),
        (["EE", "ND"], ["E", ""], True),
        (["a\n", "\nEND"], ["a", ""], True),
    ],
)
def test_no_part_of_a_stop_string_is_given_out(pieces, given, stopped):
    scanner = StopScanner(["END", "\n\n"])
    assert [*map(scanner.push, pieces), *filter(None, [scanner.flush()])] == given
    assert scanner.stopped == stopped
