"""A GEMM with its loads and MMAs marked. On Hopper, TileLang splits it into a producer and two consumers."""

import tilelang
import tilelang.language as T

import tl_trace


def gemm(M=4096, N=4096, K=4096, block_M=128, block_N=256, block_K=64, stages=3, threads=256):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block_N), T.ceildiv(M, block_M), threads=threads) as (bx, by):
            A_shared = T.alloc_shared((block_M, block_K), "float16")
            B_shared = T.alloc_shared((block_K, block_N), "float16")
            C_local = T.alloc_fragment((block_M, block_N), "float32")
            T.clear(C_local)
            for k in T.Pipelined(T.ceildiv(K, block_K), num_stages=stages):
                with T.trace("load", payload=k):
                    T.copy(A[by * block_M, k * block_K], A_shared)
                    T.copy(B[k * block_K, bx * block_N], B_shared)
                with T.trace("mma", payload=k):
                    T.gemm(A_shared, B_shared, C_local)
            with T.trace("store"):
                T.copy(C_local, C[by * block_M, bx * block_N])

    return main


if __name__ == "__main__":
    import torch

    kernel = tilelang.compile(gemm(), out_idx=[2])
    a, b = torch.randn(2, 4096, 4096, dtype=torch.float16, device="cuda")
    tl_trace.profile(lambda: kernel(a, b)).report()
