"""What a marker costs the kernel, and a launch and its records the host: python -m benchmarks.costs"""

import argparse
import io
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import tilelang
import tilelang.language as T
import torch

import tl_trace
from benchmarks.slowdown import edges_in, launcher
from benchmarks.turns import require_gpu
from examples.attention import attention
from tl_trace.decoding import assemble
from tl_trace.recording import readback

ITERATIONS, BATCH = 2048, 4
LOOPS = (3, 1), (12, 1), (12, 16)  # markers in an iteration, and FMAs between them
GRIDS = 1, 1024


def marked_loop(markers: int, work: int) -> Any:
    """`markers` instants per iteration, each after `work` dependent FMAs; it returns the cycles that the loop took."""

    def iteration(x: Any, a: Any, marked: bool) -> None:
        for number in range(markers):
            for _ in range(work):
                T.buffer_store(x, x[0] * a + a, 0)
            if marked:
                T.trace(f"marker {number}")

    def kernel(marked: bool) -> Any:
        @T.prim_func
        def main(X: T.Tensor((128,), "float32"), Cycles: T.Tensor((1,), "int64"), a: T.float32):
            with T.Kernel(1, threads=128):
                x = T.alloc_local((1,), "float32")
                x[0] = X[T.get_thread_binding()]
                start = T.alloc_var("int64", init=T.call_extern("int64", "clock64"))
                for _ in T.serial(ITERATIONS):
                    iteration(x, a, marked)
                Cycles[0] = T.call_extern("int64", "clock64") - start
                X[T.get_thread_binding()] = x[0]

        return tilelang.compile(main)

    return kernel


def marker_cycles(markers: int, work: int) -> float:
    make, x, cycles = (
        marked_loop(markers, work),
        torch.ones(128, device="cuda"),
        torch.zeros(1, dtype=torch.int64, device="cuda"),
    )
    took = []
    for kernel in make(False), make(True):
        with tl_trace.capture(samples=False, detail="markers"):
            for _ in range(3):
                kernel(x, cycles, 0.5)
        took.append(cycles.item())
    return (took[1] - took[0]) / ITERATIONS / markers


def filling(blocks: int) -> Callable[[], Any]:
    @T.prim_func
    def main(X: T.Tensor((blocks, 128), "float32")):
        with T.Kernel(blocks, threads=128) as block:
            T.fill(X[block, :], 1)

    return launcher(main)


def launch_us(launch: Callable[[], Any], count: int = 400) -> float:
    """Host time per launch, of a kernel so short that the GPU's queue never fills."""
    launch()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(count):
        launch()
    return (time.perf_counter() - start) / count * 1e6


def host_costs(blocks: int) -> None:
    launch = filling(blocks)
    ways: dict[str, Any] = {  # the options, and how many launches go before
        "a kernel's first launches": ({}, 0),
        "later ones": ({}, 20_000),
        "an unselected kernel": ({"kernels": "none"}, 0),
        "an unselected launch": ({"launches": 0}, 0),
    }
    added: dict[str, list[float]] = {way: [] for way in ways}
    for _ in range(7):
        for way, (options, before) in ways.items():
            base = launch_us(launch)
            with tl_trace.capture(samples=False, **options):
                for _ in range(before):
                    launch()
                added[way].append(launch_us(launch, 4096 if before else 400) - base)
    print(
        f"a launch of {blocks} blocks takes {base:.1f} µs of the host; added:",
        {way: round(statistics.median(us), 2) for way, us in added.items()},
    )


def decoding() -> None:
    launch, seconds = _attention(BATCH), []

    def timed(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        data = assemble.assemble(*args, **options)
        seconds.append(time.perf_counter() - start)
        return data

    readback.assemble = timed
    for detail in "markers", "auto":
        totals = []
        for _ in range(5):
            with tl_trace.capture(samples=False, detail=detail) as trace:
                launch()
                torch.cuda.synchronize()
                start = time.perf_counter()
            trace.report(io.StringIO())
            totals.append(time.perf_counter() - start)
        count = edges_in(trace)
        rate = count / statistics.median(seconds[-5:]) / 1e6
        print(
            f"attention, {detail}: {count} begins and ends, {rate:.0f} million a second; "
            f"to its report {statistics.median(totals):.3f} s (first {totals[0]:.3f})"
        )


def _build_twin(make: Callable[..., Any], argument: Any, detail: str) -> None:
    launch = make(argument)
    with tl_trace.capture(samples=False, detail=detail):
        launch()


def _attention(batch: int) -> Callable[[], Any]:
    return launcher(attention(batch))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    require_gpu()
    with ProcessPoolExecutor(8, get_context("spawn")) as pool:  # fills TileLang's disk cache
        jobs = [pool.submit(marker_cycles, *loop) for loop in LOOPS]
        jobs += [pool.submit(_build_twin, filling, blocks, "auto") for blocks in GRIDS]
        jobs += [pool.submit(_build_twin, _attention, BATCH, detail) for detail in ("markers", "auto")]
    for job in jobs:
        job.result()
    print(torch.cuda.get_device_name())
    for markers, work in LOOPS:
        print(f"{markers} markers an iteration, {work} FMAs apart: {marker_cycles(markers, work):.1f} cycles each")
    for blocks in GRIDS:
        host_costs(blocks)
    decoding()


if __name__ == "__main__":
    main()
