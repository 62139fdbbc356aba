"""The benchmark's kernels in Mosaic GPU, whose profiler records each `jax.named_scope`.

The GEMM and attention are JAX's own. They have no scopes, so their calls are wrapped while they are traced.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax._src.pallas.mosaic_gpu.pipeline import BufferedRef
from jax.experimental.pallas.ops.gpu import attention_mgpu, hopper_matmul_mgpu

from benchmarks.peers.cases import VECTOR_TILE


def gemm(a: jax.Array, b: jax.Array, columns: int = 256) -> jax.Array:
    """Persistent, in tiles of 128 x `columns` x 64. Its ranges are `load` and `mma`."""
    config = hopper_matmul_mgpu.TuningConfig(tile_m=128, tile_n=columns // 2, tile_k=64, max_concurrent_steps=3)
    pipeline, copy_in, load = plgpu.emit_pipeline_warp_specialized, BufferedRef.copy_in, contextlib.ExitStack()
    operands = itertools.cycle("AB")

    def copy_in_pairs(*args: Any) -> None:
        if (operand := next(operands)) == "A":
            load.enter_context(jax.named_scope("load"))
        copy_in(*args)
        if operand == "B":
            load.close()

    def scoped_pipeline(body: Callable[..., Any], **options: Any) -> Any:
        return pipeline(_scoped("mma", body), **options)

    with (
        mock.patch.object(plgpu, "emit_pipeline_warp_specialized", scoped_pipeline),
        mock.patch.object(BufferedRef, "copy_in", copy_in_pairs),
    ):
        return hopper_matmul_mgpu.matmul(a, b, None, config)


def roles(a: jax.Array, b: jax.Array) -> jax.Array:
    """That GEMM's roles are written by hand already."""
    return gemm(a, b, columns=128)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """In tiles of 128 x 128. Its ranges are `load`, once for K and once for V, `qk`, `softmax` and `pv`."""
    config = attention_mgpu.TuningConfig(block_q=64, block_kv=128, max_concurrent_steps=2)
    run_scoped, run_state, softmax = pl.run_scoped, pl.run_state, contextlib.ExitStack()

    def qk_then_softmax(body: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if getattr(body, "__name__", "") != "compute_qk":
            return run_scoped(body, *args, **kwargs)
        scores = _scoped("qk", run_scoped)(body, *args, **kwargs)
        softmax.enter_context(jax.named_scope("softmax"))
        return scores

    def pv(body: Callable[..., Any]) -> Any:
        softmax.close()
        return _scoped("pv", run_state(body))

    with (
        mock.patch.object(pl, "run_scoped", qk_then_softmax),
        mock.patch.object(pl, "run_state", pv),
        mock.patch.object(plgpu, "copy_gmem_to_smem", _scoped("load", plgpu.copy_gmem_to_smem)),
    ):
        return attention_mgpu._attention_forward(q, k, v, config)


def norm(x: jax.Array) -> jax.Array:
    def body(x_ref: Any, y_ref: Any) -> None:
        row = jax.lax.axis_index("block")
        with jax.named_scope("load"):
            values = x_ref[row].astype("float32")
        with jax.named_scope("reduce"):
            total = (values * values).sum()
        with jax.named_scope("store"):
            y_ref[row] = (values * jax.lax.rsqrt(total / x.shape[1] + 1e-6)).astype("float16")

    return _over_blocks(body, x.shape[0], x)


def add(a: jax.Array, b: jax.Array) -> jax.Array:
    def body(a_ref: Any, b_ref: Any, c_ref: Any) -> None:
        tile = pl.ds(jax.lax.axis_index("block") * VECTOR_TILE, VECTOR_TILE)
        with jax.named_scope("load"):
            left, right = a_ref[tile], b_ref[tile]
        with jax.named_scope("store"):
            c_ref[tile] = left + right

    return _over_blocks(body, a.size // VECTOR_TILE, a, b)


def _over_blocks(body: Callable[..., None], blocks: int, *inputs: jax.Array) -> jax.Array:
    output = jax.ShapeDtypeStruct(inputs[0].shape, inputs[0].dtype)
    params = plgpu.CompilerParams(approx_math=True)
    return plgpu.kernel(body, out_type=output, grid=(blocks,), grid_names=("block",), compiler_params=params)(*inputs)


@contextlib.contextmanager
def profiler_on(ranges: int, folder: str) -> Iterator[None]:
    """Kernels traced in here have room for so many ranges in each warpgroup."""
    params = functools.partial(plgpu.CompilerParams, profile_space=ranges, profile_dir=folder)
    with mock.patch.object(plgpu, "CompilerParams", params):
        yield


def _scoped(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(name):
            return function(*args, **kwargs)

    return in_scope
