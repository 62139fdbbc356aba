"""The benchmark's kernels in TileLang: three of the examples, a norm and a vector sum."""

from typing import Any

import tilelang
import tilelang.language as T
import torch

from benchmarks.peers.cases import VECTOR_TILE, Case
from examples.attention import FAST_MATH, attention
from examples.gemm import gemm
from examples.roles import roles


def norm(rows: int, width: int) -> Any:
    @T.prim_func
    def main(X: T.Tensor((rows, width), "float16"), Y: T.Tensor((rows, width), "float16")):
        with T.Kernel(rows, threads=128) as row:
            values = T.alloc_fragment((1, width), "float32")
            squares = T.alloc_fragment((1, width), "float32")
            total = T.alloc_fragment((1,), "float32")
            with T.trace("load"):
                T.copy(X[row, 0], values)
            with T.trace("reduce"):
                for i, j in T.Parallel(1, width):
                    squares[i, j] = values[i, j] * values[i, j]
                T.reduce_sum(squares, total, dim=1)
            with T.trace("store"):
                for i, j in T.Parallel(1, width):
                    Y[row + i, j] = values[i, j] * T.rsqrt(total[i] / width + 1e-6)

    return main


def add(size: int) -> Any:
    @T.prim_func
    def main(A: T.Tensor((size,), "float16"), B: T.Tensor((size,), "float16"), C: T.Tensor((size,), "float16")):
        with T.Kernel(size // VECTOR_TILE, threads=128) as block:
            a = T.alloc_fragment((VECTOR_TILE,), "float16")
            b = T.alloc_fragment((VECTOR_TILE,), "float16")
            with T.trace("load"):
                T.copy(A[block * VECTOR_TILE], a)
                T.copy(B[block * VECTOR_TILE], b)
            with T.trace("store"):
                for i in T.Parallel(VECTOR_TILE):
                    C[block * VECTOR_TILE + i] = a[i] + b[i]

    return main


def define(case: Case) -> Any:
    """The case's PrimFunc. Its last parameter is its output."""
    return {make.__name__: make for make in (attention, gemm, roles, norm, add)}[case.kernel](*case.shape)


def build(func: Any) -> Any:
    return tilelang.compile(func, pass_configs=FAST_MATH)


def tensors_for(kernel: Any) -> list[torch.Tensor]:
    return [torch.randn(*map(int, param.shape), dtype=param.torch_dtype(), device="cuda") for param in kernel.params]
