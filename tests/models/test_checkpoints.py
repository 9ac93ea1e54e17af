"""Damaged checkpoints are refused by name, and the packed store is never stale or partial."""

import json
import os
import shutil
import subprocess
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from expertmesh import LLM
from expertmesh.core.errors import HostError, ModelError
from expertmesh.models.store import PackedModel
from tests.support.server import EXPERTMESH, wait_until

PROMPT = [5, 6, 7]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EXPERTMESH_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def copy(moe, tmp_path, cache):
    return shutil.copytree(moe, tmp_path / "model")


def shard(folder):
    return min(folder.glob("model-*.safetensors"))


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_embedding(change):
    def edit(folder):
        for path in folder.glob("model-0*.safetensors"):
            tensors = load_file(path)
            if (embedding := tensors.pop("model.embed_tokens.weight", None)) is not None:
                changed = change(embedding)
                save_file(
                    tensors if changed is None else tensors | {"model.embed_tokens.weight": changed}, path
                )

    return edit


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda folder: shard(folder).unlink(), r"model-00001-of-\d+.safetensors is missing"),
        (lambda folder: os.truncate(shard(folder), 90_000), r"model-00001.* \(90.0 kB\) is cut short"),
        (
            lambda folder: shard(folder).write_text("version https://git-lfs.github.com/spec/v1\n"),
            "Git LFS pointer",
        ),
        (edit_embedding(lambda _: None), "lacks the tensor model.embed_tokens.weight"),
        (edit_embedding(lambda weights: weights.astype(np.int8)), "is I8; only"),
        (edit_embedding(lambda weights: weights * np.float32("nan")), "embedding holds NaN"),
        (edit_config(tie_word_embeddings=False), "lacks the tensor lm_head.weight"),
        (
            edit_config(intermediate_size=301),
            r"has shape \[7, 600, 108\], but config.json implies \[7, 602, 108\]",
        ),
        (edit_config(model_type="mamba"), "'mamba' is not supported; these are: granitemoe, llama"),
        (edit_config(rope_parameters={"rope_type": "spiral"}), "rope type 'spiral' is not supported"),
        (edit_config(attention_bias=True), "attention_bias"),
        (edit_config(quantization_config={}), "quantised checkpoints are not supported"),
        (edit_config(hidden_size="wide"), "hidden_size"),
        (edit_config(num_experts_per_tok=8), "chooses 8 experts for each token, but has only 7"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "cannot read .*config.json"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokeniser"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "cannot load the tokeniser"),
    ],
)
def test_a_damaged_checkpoint_is_refused_in_one_line(copy, cache, damage, complaint):
    damage(copy)
    with pytest.raises(ModelError, match=complaint) as refusal:
        LLM(copy)
    assert "\n" not in str(refusal.value)
    assert not list(cache.rglob("weights.bin"))


def test_the_store_follows_its_source_and_mends_itself(copy, cache, llm):
    (copy / "model-stray.safetensors").write_text("not a model")
    assert_array_equal(LLM(copy).logits(PROMPT), llm.logits(PROMPT))
    (weights,) = cache.rglob("weights.bin")
    packed_at = weights.stat().st_mtime_ns
    running = LLM(copy)
    assert weights.stat().st_mtime_ns == packed_at

    edit_embedding(np.negative)(copy)
    changed = LLM(copy).logits(PROMPT)
    assert not np.allclose(changed, llm.logits(PROMPT))
    assert_array_equal(running.logits(PROMPT), llm.logits(PROMPT))

    (weights,) = cache.rglob("weights.bin")
    os.truncate(weights, 4096)
    assert_array_equal(LLM(copy).logits(PROMPT), changed)

    manifest = weights.with_name("manifest.json")
    manifest.write_text('{"version": 2}')
    with pytest.raises(ModelError, match="has packed format 2; this release reads 1"):
        PackedModel(weights.parent)


def test_packing_survives_being_killed_and_being_raced(copy, cache, llm):
    command = [EXPERTMESH, "generate", str(copy), "Hello", "--max-tokens", "8"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True) as killed:
        wait_until(lambda: list(cache.glob("*/partial/weights.bin")))
        os.killpg(killed.pid, 9)
    racers = [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in "ab"
    ]
    (first, first_log), (second, second_log) = (racer.communicate() for racer in racers)
    assert [racer.returncode for racer in racers] == [0, 0]
    assert first == second
    assert (first_log + second_log).count("Packing weights") == 1
    assert len(list(cache.rglob("weights.bin"))) == 1
    assert_array_equal(LLM(copy).logits(PROMPT), llm.logits(PROMPT))


def test_a_full_disk_is_reported_before_packing(copy, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(HostError, match=r"packing needs \S+ MB in .*, but 1.0 kB is free"):
        LLM(copy)
