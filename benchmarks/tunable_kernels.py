"""GEMMs, attention, norms and scans whose parameters can plant a defect. See planted_defects.py."""

import tilelang.language as T

HALF, FLOAT = "float16", "float32"


def gemm(M, N, K, tile_m=128, tile_n=256, tile_k=64, stages=3, threads=256, staged_store=False):
    @T.prim_func
    def matmul(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float16")):
        with T.Kernel(N // tile_n, M // tile_m, threads=threads) as (col, row):
            A_tile = T.alloc_shared((tile_m, tile_k), "float16")
            B_tile = T.alloc_shared((tile_k, tile_n), "float16")
            acc = T.alloc_fragment((tile_m, tile_n), "float32")
            T.clear(acc)
            for k in T.Pipelined(K // tile_k, num_stages=stages):
                T.copy(A[row * tile_m, k * tile_k], A_tile)
                T.copy(B[k * tile_k, col * tile_n], B_tile)
                T.gemm(A_tile, B_tile, acc)
            if staged_store:
                C_tile = T.alloc_shared((tile_m, tile_n), "float16")
                T.copy(acc, C_tile)
                T.copy(C_tile, C[row * tile_m, col * tile_n])
            else:
                T.copy(acc, C[row * tile_m, col * tile_n])

    return matmul


def gathered_gemm(M, N, K, looked_up, tile=128, tile_k=32):
    """With `looked_up`, each step reads from a table, a cache line apart, how far its tile of B is shifted."""
    steps = K // tile_k

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), HALF),
        B: T.Tensor((K, N), HALF),
        Shift: T.Tensor((M // tile, N // tile, steps, 32), "int32"),
        C: T.Tensor((M, N), HALF),
    ):
        with T.Kernel(N // tile, M // tile, threads=128) as (col, row):
            A_tile = T.alloc_shared((tile, tile_k), HALF)
            B_tile = T.alloc_shared((tile_k, tile), HALF)
            C_tile = T.alloc_shared((tile, tile), HALF)
            acc = T.alloc_fragment((tile, tile), FLOAT)
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=4):
                T.copy(A[row * tile, k * tile_k], A_tile)
                if looked_up:
                    T.copy(B[(k + Shift[row, col, k, 0]) * tile_k, col * tile], B_tile)
                else:
                    T.copy(B[k * tile_k, col * tile], B_tile)
                T.gemm(A_tile, B_tile, acc)
            T.copy(acc, C_tile)
            T.copy(C_tile, C[row * tile, col * tile])

    return matmul


def attention(heads, length, dim=128, tile_m=128, tile_n=128, stages=2, threads=256, causal=False, longest_first=True):
    shape, rows = (heads, length, dim), length // tile_m
    scale = 1.44269504 * dim**-0.5

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, HALF), K: T.Tensor(shape, HALF), V: T.Tensor(shape, HALF), Out: T.Tensor(shape, HALF)
    ):
        with T.Kernel(heads, rows, threads=threads) as (head, order):
            row = rows - 1 - order if longest_first else order
            Q_tile = T.alloc_shared((tile_m, dim), HALF)
            K_tile = T.alloc_shared((tile_n, dim), HALF)
            V_tile = T.alloc_shared((tile_n, dim), HALF)
            scores = T.alloc_fragment((tile_m, tile_n), FLOAT)
            weights = T.alloc_fragment((tile_m, tile_n), HALF)
            acc = T.alloc_fragment((tile_m, dim), FLOAT)
            peak = T.alloc_fragment((tile_m,), FLOAT)
            fade = T.alloc_fragment((tile_m,), FLOAT)
            added = T.alloc_fragment((tile_m,), FLOAT)
            total = T.alloc_fragment((tile_m,), FLOAT)
            T.copy(Q[head, row * tile_m : (row + 1) * tile_m, :], Q_tile)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -1e30)
            for k in T.Pipelined(T.ceildiv((row + 1) * tile_m if causal else length, tile_n), num_stages=stages):
                T.copy(K[head, k * tile_n : (k + 1) * tile_n, :], K_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(peak, fade)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(tile_m):
                    fade[i] = T.exp2((fade[i] - peak[i]) * scale)
                for i, j in T.Parallel(tile_m, tile_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, added, dim=1)
                for i in T.Parallel(tile_m):
                    total[i] = total[i] * fade[i] + added[i]
                for i, j in T.Parallel(tile_m, dim):
                    acc[i, j] *= fade[i]
                T.copy(scores, weights)
                T.copy(V[head, k * tile_n : (k + 1) * tile_n, :], V_tile)
                T.gemm(weights, V_tile, acc, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(tile_m, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Q_tile)
            T.copy(Q_tile, Out[head, row * tile_m : (row + 1) * tile_m, :])

    return attend


def norm(rows, width, vector=8, interleaved=True, rows_a_block=1, threads=128):
    """An RMS norm. A thread takes `vector` elements at a time, next to its neighbour's or in a stretch of its own."""
    steps = width // threads // vector

    def column(thread, step):
        return (step * threads + thread if interleaved else thread * steps + step) * vector

    @T.prim_func
    def normalise(X: T.Tensor((rows, width), HALF), Y: T.Tensor((rows, width), HALF)):
        with T.Kernel(rows // rows_a_block, threads=threads) as block:
            thread = T.get_thread_binding()
            values = T.alloc_local((vector,), HALF)
            own = T.alloc_local((1,), FLOAT)
            sums = T.alloc_fragment((threads,), FLOAT)
            total = T.alloc_fragment((1,), FLOAT)
            for row in T.serial(block * rows_a_block, (block + 1) * rows_a_block):
                own[0] = 0
                for step in T.serial(steps):
                    for i in T.vectorized(vector):
                        values[i] = X[row, column(thread, step) + i]
                    for i in T.unroll(vector):
                        own[0] += T.cast(values[i], FLOAT) * T.cast(values[i], FLOAT)
                for i in T.Parallel(threads):
                    sums[i] = own[0]
                T.reduce_sum(sums, total, dim=0)
                own[0] = T.rsqrt(total[0] / width + 1e-6)
                for step in T.serial(steps):
                    for i in T.vectorized(vector):
                        values[i] = X[row, column(thread, step) + i]
                    for i in T.unroll(vector):
                        values[i] = values[i] * own[0]
                    for i in T.vectorized(vector):
                        Y[row, column(thread, step) + i] = values[i]

    return normalise


def row_scan(rows, width=32, padding=4, passes=4, threads=128):
    """Each thread sums along its row of a tile in shared memory, over and over. Unpadded rows start in one bank."""

    @T.prim_func
    def scan(X: T.Tensor((rows, width), FLOAT), Y: T.Tensor((rows, width), FLOAT)):
        with T.Kernel(rows // threads, threads=threads) as block:
            thread = T.get_thread_binding()
            tile = T.alloc_shared((threads, width + padding), FLOAT)
            running = T.alloc_local((1,), FLOAT)
            for i, j in T.Parallel(threads, width):
                tile[i, j] = X[block * threads + i, j]
            for _ in T.serial(passes):
                running[0] = 0
                for j in T.serial(width):
                    running[0] += tile[thread, j]
                    tile[thread, j] = running[0]
                T.sync_threads()
            for i, j in T.Parallel(threads, width):
                Y[block * threads + i, j] = tile[i, j]

    return scan


def sequence_scan(sequences, length, by_step=True, threads=128):
    """Each thread runs a recurrence along one sequence. With `by_step`, the sequences' nth values lie together."""
    shape = (length, sequences) if by_step else (sequences, length)

    def at(sequence, step):
        return (step, sequence) if by_step else (sequence, step)

    @T.prim_func
    def scan(X: T.Tensor(shape, FLOAT), Y: T.Tensor(shape, FLOAT)):
        with T.Kernel(sequences // threads, threads=threads) as block:
            sequence = block * threads + T.get_thread_binding()
            state = T.alloc_local((1,), FLOAT)
            state[0] = 0
            for step in T.serial(length):
                state[0] = state[0] * 0.9 + X[at(sequence, step)]
                Y[at(sequence, step)] = state[0]

    return scan
