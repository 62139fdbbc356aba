"""A GEMM with hand-written roles: one warpgroup loads with TMA, and the other multiplies."""

import tilelang
import tilelang.language as T

import tl_trace


def roles(M=4096, N=4096, K=4096, block=128, block_K=64, stages=3):
    steps = T.ceildiv(K, block_K)

    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(T.ceildiv(N, block), T.ceildiv(M, block), threads=256) as (bx, by):
            A_shared = T.alloc_shared((stages, block, block_K), "float16")
            B_shared = T.alloc_shared((stages, block_K, block), "float16")
            C_local = T.alloc_fragment((block, block), "float32")
            full = T.alloc_barrier([128] * stages)
            empty = T.alloc_barrier([128] * stages)
            row, col = by * block, bx * block

            # One if/else: between two separate branches TileLang would put a block barrier, and deadlock.
            if T.get_thread_binding() >= 128:
                for k in T.serial(steps):
                    stage, at = k % stages, k * block_K
                    T.mbarrier_wait_parity(empty[stage], (k // stages + 1) % 2)
                    with T.trace("load", payload=k):
                        T.tma_copy(A[row : row + block, at : at + block_K], A_shared[stage, :, :], barrier=full[stage])
                        T.tma_copy(B[at : at + block_K, col : col + block], B_shared[stage, :, :], barrier=full[stage])
                    T.mbarrier_arrive(full[stage])
            else:
                T.clear(C_local)
                for k in T.serial(steps):
                    stage = k % stages
                    T.mbarrier_wait_parity(full[stage], k // stages % 2)
                    with T.trace("mma", payload=k):
                        T.gemm(A_shared[stage, :, :], B_shared[stage, :, :], C_local)
                    T.mbarrier_arrive(empty[stage])
                with T.trace("store"):
                    T.copy(C_local, C[row, col])

    return main


if __name__ == "__main__":
    import torch

    kernel = tilelang.compile(roles(), out_idx=[2])
    a, b = torch.randn(2, 4096, 4096, dtype=torch.float16, device="cuda")
    tl_trace.profile(lambda: kernel(a, b)).report()
