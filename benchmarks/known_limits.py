"""Kernels whose limit is known by construction. See verdicts.py."""

from dataclasses import is_dataclass, replace
from pathlib import Path

import tilelang
import tilelang.language as T
import torch

import tl_trace
from benchmarks.tunable_kernels import attention, gemm

STRAGGLER = 37


def ragged(rows, width=1024, usual=8, longest=96):
    """Every block refines its row `usual` times, but for one that takes `longest`."""

    @T.prim_func
    def refine(X: T.Tensor((rows, width), "float32"), Y: T.Tensor((rows, width), "float32")):
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((width,), "float32")
            T.copy(X[row, :], values)
            for _ in T.serial(T.if_then_else(row == STRAGGLER, longest, usual)):
                for i in T.Parallel(width):
                    values[i] = T.cos(T.cos(T.cos(values[i])))
            T.copy(values, Y[row, :])

    return refine


def alternating(blocks, steps, rounds=48):
    """Alternates between a product and `steps` multiply-adds per element, on tiles that are loaded once."""

    @T.prim_func
    def recurrence(
        A: T.Tensor((blocks * 64, 128), "float16"),
        B: T.Tensor((128, 128), "float16"),
        C: T.Tensor((blocks * 64, 128), "float16"),
    ):
        with T.Kernel(blocks, threads=128) as row:
            A_tile = T.alloc_shared((64, 128), "float16")
            B_tile = T.alloc_shared((128, 128), "float16")
            state = T.alloc_fragment((64, 128), "float32")
            T.copy(A[row * 64, 0], A_tile)
            T.copy(B, B_tile)
            T.clear(state)
            for _ in T.serial(rounds):
                T.gemm(A_tile, B_tile, state)
                for i, j in T.Parallel(64, 128):
                    state[i, j] = damped(state[i, j], steps)
            T.copy(state, C[row * 64, 0])

    return recurrence


def damped(value, steps):
    for _ in range(steps):
        value = value * 0.9 + 0.1
    return value


# Each makes its kernel for a card with `sms` SMs. All but "last_wave" fit one wave.
LIMITS = {
    "loads": lambda sms: gemm(64, 128 * sms, 4096, tile_m=64, tile_n=128, tile_k=128, stages=2, threads=128),
    "mma": lambda sms: gemm(128 * (sms // 11), 256 * 11, 4096, staged_store=True),
    "softmax": lambda sms: attention(sms // 11, 128 * 11, dim=32, stages=3),  # narrow heads make small products
    "straggler": lambda sms: ragged(sms),
    "last_wave": lambda sms: gemm(128 * (sms // 4 + 1), 256 * 4, 2048, staged_store=True),
    "balanced": lambda sms: alternating(sms, steps=9),
}


def prepare(case):
    """A call that launches the case's kernel on random inputs."""
    func = LIMITS[case](torch.cuda.get_device_properties(0).multi_processor_count)
    kernel = tilelang.compile(func)
    buffers = [func.buffer_map[param] for param in func.params]
    tensors = [
        torch.randn([int(n) for n in buffer.shape], dtype=getattr(torch, str(buffer.dtype)), device="cuda")
        for buffer in buffers
    ]
    return lambda: kernel(*tensors)


def portable(trace):
    """The trace with bare file names for paths and nothing of its process, fit to commit."""
    data = trace.data
    kernels = tuple(
        replace(k, source=tuple((Path(file).name, *rest) for file, *rest in k.source)) for k in data.kernels
    )
    return tl_trace.Trace(
        replace(data, run=replace(data.run, process=None), kernels=_bare(kernels), sites=_bare(data.sites))
    )


def _bare(value):
    if isinstance(value, tuple):
        return tuple(map(_bare, value))
    if not is_dataclass(value):
        return value
    return replace(
        value, **{name: Path(own).name if name == "file" else _bare(own) for name, own in vars(value).items()}
    )
