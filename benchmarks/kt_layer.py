"""The peer's side of expert_layer.py, for its own interpreter: SHAPE METHOD THREADS TOKENS..."""

import json
import sys

import numpy as np
from kt_kernel import kt_kernel_ext as kt
from layer_timing import SHAPES, Shape, time_layer

# Weights in a block, its bytes, and how many of those are the float16 scales at its start.
GGUF_BLOCKS = {"Q4_K": (256, 144, 4), "Q8_0": (32, 34, 2)}
RAW_GROUP = 32
random = np.random.default_rng(0)


def bfloats(values):
    return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)


def matrices(shape: Shape, method: str):  # [gate, up, down][experts][bytes or bfloats]
    count = shape.width * shape.inner
    if method == "BF16":
        one = bfloats(random.standard_normal(count, np.float32) / 50)
    elif method == "RAWINT4":
        one = random.integers(256, size=count // 2, dtype=np.uint8)
    else:
        weights, size, scales = GGUF_BLOCKS[method]
        one = random.integers(256, size=(count // weights, size), dtype=np.uint8)
        one[:, :scales].view(np.float16)[:] = 1e-4
    return np.tile(one.ravel(), (3, shape.stored, 1))


def load(shape: Shape, method: str, pool, most_tokens: int):
    """Returns the layer, and the arrays that it may still point into."""
    on_gpu, weights = np.zeros(shape.stored, bool), matrices(shape, method)
    scales = np.full((3, shape.stored, shape.width * shape.inner // RAW_GROUP), bfloats(0.01))
    config = kt.moe.MOEConfig(shape.stored, shape.chosen, shape.width, shape.inner, on_gpu.ctypes.data)
    config.layer_idx, config.pool, config.max_len = 0, pool.backend_, most_tokens
    for role, matrix, scale in zip(("gate", "up", "down"), weights, scales, strict=True):
        if method in GGUF_BLOCKS:
            setattr(config, f"{role}_proj", matrix.ctypes.data)
            setattr(config, f"{role}_type", getattr(kt.kvcache.ggml_type, method))
        else:
            setattr(config, f"{role}_projs", [[expert.ctypes.data for expert in matrix]])
            setattr(config, f"{role}_scales", [[expert.ctypes.data for expert in scale]])
    if method in GGUF_BLOCKS:
        config.m_block, config.group_min_len, config.group_max_len = 32, 10, most_tokens
        config.hidden_type = kt.kvcache.ggml_type.BF16
        kind = kt.moe.MOE
    elif method == "RAWINT4":
        config.quant_config.bits, config.quant_config.group_size = 4, RAW_GROUP
        config.quant_config.zero_point = False
        kind = getattr(kt.moe, "AMXInt4_KGroup_MOE", None) or kt.moe.AVX2RawInt4_MOE
    else:
        kind = getattr(kt.moe, "AMXBF16_MOE", None) or kt.moe.AVX2BF16_MOE
    layer, order = kind(config), np.arange(shape.stored)
    pool.submit(layer.load_weights_task(order.ctypes.data))
    pool.sync()
    return layer, (on_gpu, weights, scales, order)


def main() -> None:
    name, method, threads, *sizes = sys.argv[1:]
    shape, sizes = SHAPES[name], list(map(int, sizes))
    workers = kt.WorkerPoolConfig()
    workers.subpool_count, workers.subpool_numa_map, workers.subpool_thread_count = 1, [0], [int(threads)]
    pool = kt.CPUInfer(workers)
    layer, _arrays = load(shape, method, pool, max(sizes))
    outputs = []

    def prepare(hidden, experts, weights):
        count, hidden = np.int32([len(hidden)]), bfloats(hidden)
        outputs[:] = [out := np.zeros_like(hidden)]

        def call():
            addresses = (array.ctypes.data for array in (experts, weights, hidden, out))
            pool.submit(layer.forward_task(count.ctypes.data, shape.chosen, *addresses, False))
            pool.sync()

        return call

    times = [time_layer(shape, tokens, prepare) for tokens in sizes]
    result = (outputs[0].astype(np.uint32) << 16).view(np.float32)
    if not (np.isfinite(result).all() and result.any()):
        sys.exit("the layer computed nothing")
    print("\nmilliseconds", json.dumps(times), flush=True)


if __name__ == "__main__":
    main()
