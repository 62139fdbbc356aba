"""Traces a small matrix product and prints its report: on the GPU if there is one, else on TileLang's CPU target."""

import tilelang
import tilelang.language as T
import torch

import tl_trace

ON_GPU = torch.cuda.is_available()
SIZE, TILE = (1024, 64) if ON_GPU else (256, 32)
DTYPE = "float16" if ON_GPU else "float32"
alloc_tile, alloc_sum = (T.alloc_shared, T.alloc_fragment) if ON_GPU else (T.alloc_local, T.alloc_local)


@T.prim_func
def matmul(A: T.Tensor((SIZE, SIZE), DTYPE), B: T.Tensor((SIZE, SIZE), DTYPE), C: T.Tensor((SIZE, SIZE), DTYPE)):
    with T.Kernel(SIZE // TILE, SIZE // TILE, threads=128) as (bx, by):
        A_tile = alloc_tile((TILE, TILE), DTYPE)
        B_tile = alloc_tile((TILE, TILE), DTYPE)
        total = alloc_sum((TILE, TILE), "float32")
        T.clear(total)
        for k in T.Pipelined(SIZE // TILE, num_stages=2):
            with T.trace("load", payload=k):
                T.copy(A[by * TILE, k * TILE], A_tile)
                T.copy(B[k * TILE, bx * TILE], B_tile)
            with T.trace("multiply", payload=k):
                T.gemm(A_tile, B_tile, total)
        with T.trace("store"):
            T.copy(total, C[by * TILE, bx * TILE])


if __name__ == "__main__":
    if not ON_GPU:
        print("No GPU found: tracing on TileLang's CPU target.")
    kernel = tilelang.compile(matmul, out_idx=[2], target="cuda" if ON_GPU else "c")
    a, b = torch.randn(2, SIZE, SIZE, dtype=getattr(torch, DTYPE), device="cuda" if ON_GPU else "cpu")

    with tl_trace.capture() as trace:
        c = kernel(a, b)

    torch.testing.assert_close(c, a @ b, rtol=1e-2, atol=1e-1)
    trace.report()
