import numpy as np
import pytest

from expertmesh import _native
from expertmesh.backends.cpu.ops import CpuOps
from expertmesh.core.host import core_budget
from expertmesh.core.ops import PackedMatrix
from expertmesh.models.packing import pack_matrix


class Kernels(CpuOps):
    def pack(self, weights, format):
        return PackedMatrix(
            pack_matrix(weights, format, self.quantize).view(np.uint8), format, *weights.shape
        )

    def unpack(self, packed):
        out = np.empty((packed.rows, packed.columns), np.float32)
        self.embed(self.matrix(packed), np.arange(packed.rows, dtype=np.int32), 1.0, out)
        return out.astype(np.float64)

    def product(self, values, packed):
        out = np.full((len(values), packed.rows), np.nan, np.float32)
        self.linear(values, [self.matrix(packed)], out)
        return out


@pytest.fixture(scope="module", params=_native.tiers())
def ops(request):
    return Kernels(core_budget(), tier=request.param)


@pytest.fixture(scope="module")
def portable():
    """What every tier must equal to the last bit, here on one thread."""
    return Kernels(core_budget(1), tier="portable")


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape, np.float32)
