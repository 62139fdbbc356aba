"""The benchmark's kernels in Triton, with Proton's scopes where the TileLang kernels have ranges."""

import triton
import triton.language as tl
import triton.profiler.language as scopes

scopes.enable_semantic("triton")


@triton.jit
def gemm(A, B, C, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows = tl.program_id(1) * 128 + tl.arange(0, 128)
    columns = tl.program_id(0) * 256 + tl.arange(0, 256)
    total = tl.zeros((128, 256), tl.float32)
    for step in range(K // 64):
        depth = step * 64 + tl.arange(0, 64)
        scopes.enter_scope("load")
        a = tl.load(A + rows[:, None] * K + depth[None, :])
        b = tl.load(B + depth[:, None] * N + columns[None, :])
        scopes.exit_scope("load")
        scopes.enter_scope("mma")
        total = tl.dot(a, b, total)
        scopes.exit_scope("mma")
    scopes.enter_scope("store")
    tl.store(C + rows[:, None] * N + columns[None, :], total.to(tl.float16))
    scopes.exit_scope("store")


@triton.jit
def attention(Q, K, V, Out, LENGTH: tl.constexpr, WIDTH: tl.constexpr):
    scale: tl.constexpr = 1.44269504 / WIDTH**0.5
    head = tl.program_id(1) * LENGTH * WIDTH
    rows, features = tl.program_id(0) * 128 + tl.arange(0, 128), tl.arange(0, WIDTH)
    q = tl.load(Q + head + rows[:, None] * WIDTH + features[None, :])
    total = tl.zeros((128, WIDTH), tl.float32)
    peak, weight = tl.full((128,), -1e30, tl.float32), tl.zeros((128,), tl.float32)
    for step in range(LENGTH // 128):
        keys = step * 128 + tl.arange(0, 128)
        scopes.enter_scope("load_k")
        k = tl.load(K + head + keys[None, :] * WIDTH + features[:, None])
        scopes.exit_scope("load_k")
        scopes.enter_scope("qk")
        scores = tl.dot(q, k)
        scopes.exit_scope("qk")
        scopes.enter_scope("softmax")
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares, decay = tl.math.exp2(scores * scale - new_peak[:, None]), tl.math.exp2(peak - new_peak)
        peak, weight, total = new_peak, weight * decay + tl.sum(shares, 1), total * decay[:, None]
        halves = shares.to(tl.float16)
        scopes.exit_scope("softmax")
        scopes.enter_scope("load_v")
        v = tl.load(V + head + keys[:, None] * WIDTH + features[None, :])
        scopes.exit_scope("load_v")
        scopes.enter_scope("pv")
        total = tl.dot(halves, v, total)
        scopes.exit_scope("pv")
    tl.store(Out + head + rows[:, None] * WIDTH + features[None, :], (total / weight[:, None]).to(tl.float16))


@triton.jit
def norm(X, Y, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    scopes.enter_scope("load")
    values = tl.load(X + at).to(tl.float32)
    scopes.exit_scope("load")
    scopes.enter_scope("reduce")
    total = tl.sum(values * values)
    scopes.exit_scope("reduce")
    scopes.enter_scope("store")
    tl.store(Y + at, (values * tl.rsqrt(total / WIDTH + 1e-6)).to(tl.float16))
    scopes.exit_scope("store")


@triton.jit
def add(A, B, C, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    scopes.enter_scope("load")
    a, b = tl.load(A + at), tl.load(B + at)
    scopes.exit_scope("load")
    scopes.enter_scope("store")
    tl.store(C + at, a + b)
    scopes.exit_scope("store")
