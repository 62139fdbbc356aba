"""Triton's Proton. It decodes on the host after every launch, which takes seconds, so its kernels are compiled in a
session and timed after that has ended: their code is the same, and their records go to a buffer of ours.
"""

import contextlib
import math
import tempfile
import time
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.profiler as proton
from triton.runtime._allocation import set_profile_allocator

from benchmarks.peers import triton_kernels
from benchmarks.peers.cases import DECODED, ITSELF, ROUNDS, UNTRACED, VECTOR_TILE, Case, Measurement
from benchmarks.timing import Variant, interleaved
from benchmarks.turns import one_line

_HEADER_WORDS = 10  # of a block's records; how many words each warp wrote follows
_RECORD_WORDS = 2


class Launch(NamedTuple):
    function: Any
    grid: tuple[int, int, int]
    arguments: list[Any]
    warps: int
    stages: int

    def build(self) -> Any:
        return self.function.warmup(*self.arguments, grid=self.grid, num_warps=self.warps, num_stages=self.stages)


def launch_of(case: Case, device: str) -> Launch:
    def tensors(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=torch.float16, device=device) for shape in shapes]

    function = getattr(triton_kernels, case.kernel)
    match case:
        case "gemm", (m, n, k):
            return Launch(function, (n // 256, m // 128, 1), [*tensors((m, k), (k, n), (m, n)), m, n, k], 8, 3)
        case "attention", (batch, heads, length, width):
            arguments = [*tensors(*[case.shape] * 4), length, width]
            return Launch(function, (length // 128, batch * heads, 1), arguments, 8, 2)
        case "norm", (rows, width):
            return Launch(function, (rows, 1, 1), [*tensors(case.shape, case.shape), width], 4, 1)
    return Launch(function, (case.shape[0] // VECTOR_TILE, 1, 1), [*tensors(*[case.shape] * 3), VECTOR_TILE], 4, 1)


def ways(case: Case, warps: int) -> dict[str, tuple[range, dict[str, Any]]]:
    """The warps that record, and Proton's options. Tuned ones have the least buffer that holds every record."""
    bytes_a_warp = triton.next_power_of_2(case.ranges * 2 * _RECORD_WORDS * 4)
    leaders = range(0, warps, 4)
    tuned = {"optimizations": "clock32,sched_stores"}
    sampled = {"sampling_strategy": "selective", "sampling_options": ",".join(map(str, leaders))}
    return {
        "default": (range(warps), {}),
        "tuned": (range(warps), tuned | {"buffer_size": bytes_a_warp * warps}),
        "tuned, a warp a warpgroup": (leaders, tuned | sampled | {"buffer_size": bytes_a_warp * len(leaders)}),
    }


@contextlib.contextmanager
def session(**options: Any) -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        proton.start(f"{folder}/profile", data="trace", backend="instrumentation", mode=proton.mode.Default(**options))
        try:
            yield
        finally:
            proton.finalize()


def measure(case: Case) -> Generator[None, None, Measurement]:
    """A job for `take_turns`."""
    launch, result = launch_of(case, "cuda"), Measurement({})
    output = [argument for argument in launch.arguments if isinstance(argument, torch.Tensor)][-1]

    def variant(kernel: Any) -> Variant:
        run = kernel[launch.grid]
        return Variant(lambda: run(*launch.arguments))

    variants = dict.fromkeys((UNTRACED, ITSELF), variant(launch.build()))
    variants[UNTRACED].launch()
    expected, kernels = output.clone(), {}
    for way, (warps, options) in ways(case, launch.warps).items():
        with session(**options):
            kernels[way] = launch.build(), warps
    blocks = math.prod(launch.grid)
    words = {way: kernel.metadata.profile_scratch_size // 4 for way, (kernel, _) in kernels.items()}
    scratch = torch.empty(blocks * max(words.values()), dtype=torch.int32, device="cuda")
    set_profile_allocator(lambda size, alignment, stream: scratch)
    for way, (kernel, warps) in kernels.items():
        output.zero_()
        scratch.zero_()
        (traced := variant(kernel)).launch()
        written = scratch[: blocks * words[way]].view(blocks, -1)[:, [_HEADER_WORDS + warp for warp in warps]]
        if written.all() and torch.allclose(output, expected, rtol=1e-2, atol=1e-2):
            variants[way], result.records[way] = traced, int(written.sum()) // _RECORD_WORDS
        else:
            result.remarks.append(f"{way}: not timed, as a warp recorded nothing or the output changed")
    yield
    result.times = interleaved(variants, ROUNDS)
    yield
    if case == DECODED and "default" in result.records:
        try:
            result.records_a_second = _decoding_rate(case, result.records["default"] // blocks)
        except RuntimeError as error:
            result.remarks.append(f"decoding failed: {one_line(error)}")
    return result


def _decoding_rate(case: Case, records_a_block: int) -> float:
    """On four heads' blocks, after a launch that sets up its host buffers. Writing its file is not counted."""
    launch = launch_of(Case(case.kernel, (1, 4, *case.shape[2:])), "cuda")
    with session(buffer_size=32768):  # a new build: Proton decodes only kernels that were loaded in its session
        run = launch.function[launch.grid]
        for _ in range(2):
            torch.cuda.synchronize()
            start = time.perf_counter()
            run(*launch.arguments, num_warps=launch.warps, num_stages=launch.stages)
            seconds = time.perf_counter() - start
    return records_a_block * math.prod(launch.grid) / seconds
