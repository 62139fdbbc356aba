"""JAX's Mosaic GPU profiler. JAX launches on a stream of its own, so CUPTI times its kernels, one launch at a time."""

import io
import json
import math
import random
import tempfile
import time
import warnings
from collections.abc import Generator
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from benchmarks.peers import mosaic_kernels
from benchmarks.peers.cases import DECODED, ITSELF, ROUNDS, UNTRACED, Case, Measurement

_HEADER_WORDS = 3  # of a warpgroup's records; the last is how many words it wrote, two to a record
_DECODED_BLOCKS = 256


def input_shapes(case: Case) -> list[tuple[int, ...]]:
    match case:
        case "gemm" | "roles", (m, n, k):
            return [(m, k), (k, n)]
        case "attention", (batch, heads, length, width):
            return [(batch, length, heads, width)] * 3
    return [case.shape] * (2 if case.kernel == "add" else 1)


def ranges_a_warpgroup(case: Case, sms: int) -> int:
    """The profiler checks no bound and copies its whole buffer out, so this is just enough."""
    spare = 4  # its header, its own `Init` range, and the first loads
    match case:
        case "gemm" | "roles", (m, n, k):
            tiles = m // 128 * n // (256 if case.kernel == "gemm" else 128)
            return math.ceil(tiles / sms) * (k // 64) + spare
        case "attention", (_, _, length, _):
            return 3 * length // 128 + spare
    return case.ranges + spare


def measure(case: Case) -> Generator[None, None, Measurement]:
    """A job for `take_turns`."""
    keys = jax.random.split(jax.random.key(0), 3)
    inputs = [jax.random.normal(key, shape, "float16") for key, shape in zip(keys, input_shapes(case), strict=False)]

    def build() -> Any:
        return jax.jit(lambda *arrays: getattr(mosaic_kernels, case.kernel)(*arrays)).lower(*inputs).compile()

    # After a kernel's first launch the profiler decodes its records; after later ones it only warns.
    warnings.filterwarnings("ignore", "Failed to dump profile")
    with tempfile.TemporaryDirectory() as folder:
        kernels = dict.fromkeys((UNTRACED, ITSELF), build())
        with mosaic_kernels.profiler_on(ranges_a_warpgroup(case, jax.devices()[0].core_count), folder):
            kernels["default"] = build()
        with mock.patch.object(profiler.ProfilerSpec, "dump", autospec=True) as dump:
            same = np.allclose(kernels["default"](*inputs), kernels[UNTRACED](*inputs), rtol=1e-2, atol=1e-2)
            jax.effects_barrier()
        (spec, buffer, _), block = dump.call_args.args, dump.call_args.kwargs["block"]
        buffer = np.array(buffer).reshape(-1, math.prod(block) // 128, spec.entries_per_warpgroup)
        written = buffer[..., _HEADER_WORDS - 1]
        if not same or not written.all() or written.max() + _HEADER_WORDS > spec.entries_per_warpgroup:
            raise RuntimeError("the output changed, or a warpgroup recorded nothing or too much")
        yield
        result = Measurement(_interleaved(kernels, inputs), {"default": int(written.sum()) // 2})
        jax.effects_barrier()
    yield
    if case == DECODED:
        with mock.patch.object(json, "dump"):  # writing its file is not counted
            start = time.perf_counter()
            spec.dump(buffer[:_DECODED_BLOCKS], io.StringIO(), (_DECODED_BLOCKS,), block)
            result.records_a_second = int(written[:_DECODED_BLOCKS].sum()) / 2 / (time.perf_counter() - start)
    return result


def _interleaved(kernels: dict[str, Any], inputs: list[jax.Array]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {name: [] for name in kernels}
    order, cupti = random.Random(0), profiler.Cupti(finalize=False)
    for _ in range(ROUNDS // 2):
        for name in order.sample(list(kernels), len(kernels)):
            _, milliseconds = cupti.measure(kernels[name])(*inputs)
            times[name].append(milliseconds * 1e3)
    return times
