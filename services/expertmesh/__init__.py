"""An inference service for Mixture-of-Experts language models."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from expertmesh.llm import LLM, Completion, ExpertmeshError, SamplingParams

__all__ = ["LLM", "Completion", "ExpertmeshError", "SamplingParams"]


def __getattr__(name: str) -> object:
    # On demand, so that a worker or `--help` does not import the whole engine.
    if name in __all__:
        return getattr(import_module("expertmesh.llm"), name)
    raise AttributeError(f"module 'expertmesh' has no attribute {name!r}")
