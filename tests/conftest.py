import os

import pytest

from expertmesh import LLM
from tests.support import tiny


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["EXPERTMESH_CACHE"] = str(tmp_path_factory.mktemp("packed"))


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("moe"), "granitemoe", shard_size="2MB")


@pytest.fixture(scope="session")
def dense(tmp_path_factory):
    # Its context is long enough to keep a stream running for as long as a test needs.
    return tiny.build(tmp_path_factory.mktemp("dense"), "llama", max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def llm(moe):
    return LLM(moe)
