"""More kernels whose parameters can plant a defect, written after the verdict's rules. See planted_defects.py."""

import tilelang.language as T

BF16, FLOAT = "bfloat16", "float32"


def linear(batch, M, N, K, tile_m=256, tile_n=128, tile_k=64, stages=3, threads=256):
    """A batch of products with transposed weights, and a ReLU."""

    @T.prim_func
    def layer(X: T.Tensor((batch, M, K), BF16), W: T.Tensor((batch, N, K), BF16), Y: T.Tensor((batch, M, N), BF16)):
        with T.Kernel(M // tile_m, N // tile_n, batch, threads=threads) as (row, col, which):
            X_tile = T.alloc_shared((tile_m, tile_k), BF16)
            W_tile = T.alloc_shared((tile_n, tile_k), BF16)
            Y_tile = T.alloc_shared((tile_m, tile_n), BF16)
            acc = T.alloc_fragment((tile_m, tile_n), FLOAT)
            T.clear(acc)
            for k in T.Pipelined(K // tile_k, num_stages=stages):
                T.copy(X[which, row * tile_m, k * tile_k], X_tile)
                T.copy(W[which, col * tile_n, k * tile_k], W_tile)
                T.gemm(X_tile, W_tile, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(tile_m, tile_n):
                acc[i, j] = T.max(acc[i, j], 0)
            T.copy(acc, Y_tile)
            T.copy(Y_tile, Y[which, row * tile_m, col * tile_n])

    return layer


def split_gemm(M, N, K, splits, tile=128, tile_k=64):
    steps = K // splits // tile_k

    @T.prim_func
    def matmul(A: T.Tensor((M, K), BF16), B: T.Tensor((N, K), BF16), C: T.Tensor((M, N), FLOAT)):
        with T.Kernel(M // tile, N // tile, splits, threads=256) as (row, col, split):
            A_tile = T.alloc_shared((tile, tile_k), BF16)
            B_tile = T.alloc_shared((tile, tile_k), BF16)
            acc = T.alloc_fragment((tile, tile), FLOAT)
            T.clear(acc)
            for k in T.Pipelined(steps, num_stages=5):
                T.copy(A[row * tile, (split * steps + k) * tile_k], A_tile)
                T.copy(B[col * tile, (split * steps + k) * tile_k], B_tile)
                T.gemm(A_tile, B_tile, acc, transpose_B=True)
            T.atomic_add(C[row * tile : (row + 1) * tile, col * tile : (col + 1) * tile], acc)

    return matmul


def scaled_gemm(M, N, K, staged, tile=128, tile_k=128):
    """Each step's product is scaled by column. With `staged`, the scales come through the pipeline."""

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), BF16),
        B: T.Tensor((N, K), BF16),
        Scales: T.Tensor((M // tile, K // tile_k, N), FLOAT),
        C: T.Tensor((M, N), BF16),
    ):
        with T.Kernel(M // tile, N // tile, threads=256) as (row, col):
            A_tile = T.alloc_shared((tile, tile_k), BF16)
            B_tile = T.alloc_shared((tile, tile_k), BF16)
            scales = T.alloc_shared((tile,), FLOAT)
            part = T.alloc_fragment((tile, tile), FLOAT)
            acc = T.alloc_fragment((tile, tile), FLOAT)
            T.clear(acc)
            for k in T.Pipelined(K // tile_k, num_stages=3):
                T.copy(A[row * tile, k * tile_k], A_tile)
                T.copy(B[col * tile, k * tile_k], B_tile)
                if staged:
                    T.copy(Scales[row, k, col * tile : (col + 1) * tile], scales)
                T.gemm(A_tile, B_tile, part, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                for i, j in T.Parallel(tile, tile):
                    acc[i, j] += part[i, j] * (scales[j] if staged else Scales[row, k, col * tile + j])
            T.copy(acc, C[row * tile, col * tile])

    return matmul


def grouped_attention(
    batch, heads, queries, keys, dim=128, tile_m=128, tile_n=96, stages=2, threads=256, order=None, paged=False
):
    """Four heads share their keys. With an `order`, the batch's sequences get longer (1) or shorter (-1).

    With `paged`, each step reads from a table how far its page of keys is shifted."""
    q_shape, kv_shape, steps = (batch, queries, heads, dim), (batch, keys, heads // 4, dim), keys // tile_n
    scale, rows = 1.44269504 * dim**-0.5, queries // tile_m

    @T.prim_func
    def attend(
        Q: T.Tensor(q_shape, BF16),
        K: T.Tensor(kv_shape, BF16),
        V: T.Tensor(kv_shape, BF16),
        Pages: T.Tensor((batch, heads, rows, steps, 32), "int32"),
        Out: T.Tensor(q_shape, BF16),
    ):
        with T.Kernel(rows, heads, batch, threads=threads) as (row, head, turn):
            which = batch - 1 - turn if order == -1 else turn
            Q_tile = T.alloc_shared((tile_m, dim), BF16)
            K_tile = T.alloc_shared((tile_n, dim), BF16)
            V_tile = T.alloc_shared((tile_n, dim), BF16)
            scores = T.alloc_fragment((tile_m, tile_n), FLOAT)
            weights = T.alloc_fragment((tile_m, tile_n), BF16)
            acc = T.alloc_fragment((tile_m, dim), FLOAT)
            top = T.alloc_fragment((tile_m,), FLOAT)
            before = T.alloc_fragment((tile_m,), FLOAT)
            sums = T.alloc_fragment((tile_m,), FLOAT)
            total = T.alloc_fragment((tile_m,), FLOAT)
            T.copy(Q[which, row * tile_m : (row + 1) * tile_m, head, :], Q_tile)
            T.fill(top, -1e30)
            T.clear(total)
            T.clear(acc)
            for k in T.Pipelined((which + 1) * (steps // batch) if order else steps, num_stages=stages):
                first = (k + Pages[which, head, row, k, 0] if paged else k) * tile_n
                T.copy(K[which, first : first + tile_n, head // 4, :], K_tile)
                T.copy(V[which, first : first + tile_n, head // 4, :], V_tile)
                T.gemm(Q_tile, K_tile, scores, transpose_B=True, clear_accum=True, policy=T.GemmWarpPolicy.FullRow)
                T.copy(top, before)
                T.reduce_max(scores, top, dim=1, clear=False)
                for i, j in T.Parallel(tile_m, tile_n):
                    scores[i, j] = T.exp2(scores[i, j] * scale - top[i] * scale)
                T.reduce_sum(scores, sums, dim=1)
                for i in T.Parallel(tile_m):
                    before[i] = T.exp2((before[i] - top[i]) * scale)
                    total[i] = total[i] * before[i] + sums[i]
                T.copy(scores, weights)
                for i, j in T.Parallel(tile_m, dim):
                    acc[i, j] *= before[i]
                T.gemm(weights, V_tile, acc, policy=T.GemmWarpPolicy.FullRow)
            for i, j in T.Parallel(tile_m, dim):
                acc[i, j] /= total[i]
            T.copy(acc, Q_tile)
            T.copy(Q_tile, Out[which, row * tile_m : (row + 1) * tile_m, head, :])

    return attend


def layer_norm(rows, width, threads, room=None):
    """A block holds its row in registers. With `room`, the row passes through a buffer of so many elements."""

    @T.prim_func
    def normalise(X: T.Tensor((rows, width), BF16), Y: T.Tensor((rows, width), BF16)):
        with T.Kernel(rows, threads=threads) as row:
            values = T.alloc_fragment((width,), FLOAT)
            squares = T.alloc_fragment((width,), FLOAT)
            mean = T.alloc_fragment((1,), FLOAT)
            spread = T.alloc_fragment((1,), FLOAT)
            if room:
                staged = T.alloc_shared((room,), BF16)
                for j in T.Parallel(width):
                    staged[j] = X[row, j]
                for j in T.Parallel(width):
                    values[j] = staged[j]
            else:
                T.copy(X[row, :], values)
            T.reduce_sum(values, mean, dim=0)
            for j in T.Parallel(width):
                values[j] -= mean[0] / width
                squares[j] = values[j] * values[j]
            T.reduce_sum(squares, spread, dim=0)
            for j in T.Parallel(width):
                Y[row, j] = values[j] * T.rsqrt(spread[0] / width + 1e-5)

    return normalise


def head_norm(rows, width, lanes=32, vector=8, threads=256):
    """An L2 norm of short rows. A row has a warp, or with one of `lanes` a single thread."""
    steps = width // lanes // vector

    @T.prim_func
    def normalise(X: T.Tensor((rows, width), BF16), Y: T.Tensor((rows, width), BF16)):
        with T.Kernel(rows * lanes // threads, threads=threads) as block:
            thread = T.get_thread_binding()
            row, lane = (block * threads + thread) // lanes, thread % lanes
            values = T.alloc_local((vector,), BF16)
            total = T.alloc_local((1,), FLOAT)
            total[0] = 0
            for step in T.serial(steps):
                for i in T.vectorized(vector):
                    values[i] = X[row, (step * lanes + lane) * vector + i]
                for i in T.unroll(vector):
                    total[0] += T.cast(values[i], FLOAT) * T.cast(values[i], FLOAT)
            total[0] = T.rsqrt((T.warp_reduce_sum(total[0]) if lanes > 1 else total[0]) + 1e-6)
            for step in T.serial(steps):
                for i in T.vectorized(vector):
                    values[i] = X[row, (step * lanes + lane) * vector + i]
                for i in T.unroll(vector):
                    values[i] = values[i] * total[0]
                for i in T.vectorized(vector):
                    Y[row, (step * lanes + lane) * vector + i] = values[i]

    return normalise


def chunk_scan(sequences, length, channels=256, chunk=32, stages=3, long_ones=None):
    """Each thread runs a gated recurrence along one channel, a chunk at a time, and keeps each chunk's last state.

    With `long_ones`, only the sequences in that range have the whole length, and the others a sixteenth."""
    chunks = length // chunk

    def chunks_of(which):
        if long_ones is None:
            return chunks
        return T.if_then_else(T.And(which >= long_ones.start, which < long_ones.stop), chunks, chunks // 16)

    @T.prim_func
    def scan(X: T.Tensor((sequences, length, channels), BF16), States: T.Tensor((sequences, chunks, channels), FLOAT)):
        with T.Kernel(sequences, threads=channels) as which:
            tile = T.alloc_shared((chunk, channels), BF16)
            state = T.alloc_fragment((channels,), FLOAT)
            T.clear(state)
            for k in T.Pipelined(chunks_of(which), num_stages=stages):
                T.copy(X[which, k * chunk : (k + 1) * chunk, :], tile)
                for step in T.serial(chunk):
                    for c in T.Parallel(channels):
                        state[c] = state[c] * 0.95 + tile[step, c]
                T.copy(state, States[which, k, :])

    return scan


def transposing_scan(tiles, side=64, padding=1):
    """Each thread sums down a column of a tile, and writes the sums along a row of the result."""
    shape = (tiles, side, side)

    @T.prim_func
    def scan(X: T.Tensor(shape, FLOAT), Y: T.Tensor(shape, FLOAT)):
        with T.Kernel(tiles // 2, threads=2 * side) as block:
            thread = T.get_thread_binding()
            half, column = thread // side, thread % side
            sums = T.alloc_shared((2, side, side + padding), FLOAT)
            running = T.alloc_local((1,), FLOAT)
            running[0] = 0
            for i in T.unroll(side):
                running[0] += X[2 * block + half, i, column]
                sums[half, i, column] = running[0]
            T.sync_threads()
            for i in T.unroll(side):
                Y[2 * block + half, i, column] = sums[half, column, i]

    return scan
