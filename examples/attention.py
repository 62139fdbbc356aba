"""Flash attention's forward pass, with five ranges in its main loop."""

import math

import tilelang
import tilelang.language as T

import tl_trace

FAST_MATH = {"tl.enable_fast_math": True}


def attention(batch=4, heads=16, length=4096, dim=128, block_M=128, block_N=128, stages=2, threads=256):
    shape = (batch, length, heads, dim)
    scale = math.log2(math.e) / math.sqrt(dim)
    by_rows = T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        Q: T.Tensor(shape, "float16"),
        K: T.Tensor(shape, "float16"),
        V: T.Tensor(shape, "float16"),
        Out: T.Tensor(shape, "float16"),
    ):
        with T.Kernel(T.ceildiv(length, block_M), heads, batch, threads=threads) as (tile, head, b):
            Q_shared = T.alloc_shared((block_M, dim), "float16")
            K_shared = T.alloc_shared((block_N, dim), "float16")
            V_shared = T.alloc_shared((block_N, dim), "float16")
            Out_shared = T.alloc_shared((block_M, dim), "float16")
            scores = T.alloc_fragment((block_M, block_N), "float32")
            weights = T.alloc_fragment((block_M, block_N), "float16")
            result = T.alloc_fragment((block_M, dim), "float32")
            peak = T.alloc_fragment((block_M,), "float32")
            old_peak = T.alloc_fragment((block_M,), "float32")
            decay = T.alloc_fragment((block_M,), "float32")
            row_sum = T.alloc_fragment((block_M,), "float32")
            total = T.alloc_fragment((block_M,), "float32")

            T.copy(Q[b, tile * block_M : (tile + 1) * block_M, head, :], Q_shared)
            T.clear(result)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            for k in T.Pipelined(T.ceildiv(length, block_N), num_stages=stages):
                with T.trace("load_k", payload=k):
                    T.copy(K[b, k * block_N : (k + 1) * block_N, head, :], K_shared)
                with T.trace("qk", payload=k):
                    T.clear(scores)
                    T.gemm(Q_shared, K_shared, scores, transpose_B=True, policy=by_rows)
                with T.trace("softmax", payload=k):
                    T.copy(peak, old_peak)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(block_M):
                        decay[i] = T.exp2(old_peak[i] * scale - peak[i] * scale)
                    for i, j in T.Parallel(block_M, block_N):
                        scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                    T.reduce_sum(scores, row_sum, dim=1)
                    for i in T.Parallel(block_M):
                        total[i] = total[i] * decay[i] + row_sum[i]
                    T.copy(scores, weights)
                    for i, j in T.Parallel(block_M, dim):
                        result[i, j] *= decay[i]
                with T.trace("load_v", payload=k):
                    T.copy(V[b, k * block_N : (k + 1) * block_N, head, :], V_shared)
                with T.trace("pv", payload=k):
                    T.gemm(weights, V_shared, result, policy=by_rows)
            for i, j in T.Parallel(block_M, dim):
                result[i, j] /= total[i]
            T.copy(result, Out_shared)
            T.copy(Out_shared, Out[b, tile * block_M : (tile + 1) * block_M, head, :])

    return main


if __name__ == "__main__":
    import torch

    kernel = tilelang.compile(attention(), out_idx=[3], pass_configs=FAST_MATH)
    q, k, v = torch.randn(3, 4, 4096, 16, 128, dtype=torch.float16, device="cuda")
    tl_trace.profile(lambda: kernel(q, k, v)).report()
