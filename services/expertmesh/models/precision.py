"""Which format each tensor gets. docs/packed-format.md gives the measurements behind these."""

from expertmesh.core.config import Precision
from expertmesh.models.tensors import Tensor

# Every token passes through these, and they are a small part of a mixture of experts.
INT4_EXCEPTIONS = {"query": "q5", "key": "q5", "value": "q6", "output": "q5", "embedding": "q5", "head": "q5"}


def format_for(tensor: Tensor, stored: str, precision: Precision | None) -> str:
    if len(tensor.shape) == 1:
        return "f32"
    if precision is None or tensor.role == "router":  # a small error there picks other experts
        return stored
    return "q8" if precision == "int8" else INT4_EXCEPTIONS.get(tensor.role, "q4")
