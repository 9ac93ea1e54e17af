"""Which format each tensor gets. docs/packed-format.md gives the measurements behind these."""

from expertmesh.core.config import Precision
from expertmesh.models.tensors import Tensor

# Every token passes through these, so bits are worth more here than in an expert.
INT4_SHARED = {
    "query": "q5",
    "key": "q5",
    "value": "q6",
    "output": "q5",
    "gate_up": "q4",
    "down": "q5",
    "embedding": "q5",
    "head": "q5",
}


def format_for(tensor: Tensor, stored: str, precision: Precision | None) -> str:
    if len(tensor.shape) == 1:
        return "f32"
    if precision is None or tensor.role == "router":  # a small error there picks other experts
        return stored
    if precision == "int8":
        return "q8"
    return "q4" if tensor.expert is not None else INT4_SHARED[tensor.role]
