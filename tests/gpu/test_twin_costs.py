"""The times and costs that a trace gives, against CUPTI's for the same program. They need the GPU to themselves."""

import numpy as np
import pytest
import tilelang.language as T
import torch

import tl_trace
from tests.analysis.shapes import as_json
from tests.kernels import build, ints
from tl_trace.data.launch_times import times_of

pytestmark = pytest.mark.gpu


def crowded():
    """A marker around each step of a tight loop."""

    @T.prim_func
    def crowded(X: T.Tensor((32,), "float32"), a: T.float32):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            x = T.alloc_var("float32", init=X[thread])
            with T.trace("all steps"):
                for _ in T.serial(20_000):
                    with T.trace("step"):
                        x = x * a + a
            X[thread] = x

    return crowded


def sums(width):
    """Two kernels, each of which adds up as many rows as `Rows` says."""

    @T.macro
    def add_up(Rows, X, Out):
        with T.Kernel(64, threads=128) as block:
            row, total = T.alloc_shared((width,), "float32"), T.alloc_fragment((width,), "float32")
            T.clear(total)
            for k in T.serial(Rows[0]):
                T.copy(X[k % 16, :], row)
                for i in T.Parallel(width):
                    total[i] += row[width - 1 - i]
            T.copy(total, Out[block, :])

    @T.prim_func
    def sums(Rows: T.Tensor((1,), "int32"), X: T.Tensor((16, width), "float32"), Out: T.Tensor((64, width), "float32")):
        add_up(Rows, X, Out)
        add_up(Rows, X, Out)

    return sums


def by_cupti(program, name):
    """Nanoseconds of each launch, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        program()
        torch.cuda.synchronize()
    events = sorted((each for each in profiler.events() if name in each.name), key=lambda each: each.time_range.start)
    return np.array([1e3 * each.device_time for each in events])


def test_costly_markers_are_measured_named_and_left_out_of_the_time():
    kernel, x = build(crowded(), "cuda"), torch.ones(32, device="cuda")

    def program():
        for _ in range(40):
            kernel(x, 0.5)

    own = np.median(by_cupti(program, "crowded"))
    with tl_trace.capture(samples=False) as trace:
        program()
    reported = as_json(trace.data)["kernels"][0]
    (markers,) = (note["figures"] for note in reported["note_records"] if "dearest" in note["figures"])
    marked = [row["duration_ns"] for row in trace.launches.to_pylist() if row["twin"] == "light"]
    assert reported["median_ns"] == pytest.approx(own, rel=0.02, abs=2000)
    assert markers["dearest"] == "step" and 1 + markers["cost"] == pytest.approx(np.median(marked) / own, rel=0.05)
    assert markers["cost"] > 0.2


def unequal_launches(width):
    """For each kernel of `sums`, its times and CUPTI's, once the cost of each twin that ran has been checked."""
    kernel = build(sums(width), "cuda")
    x, out = (torch.ones(rows, width, device="cuda") for rows in (16, 64))
    counts = [ints([rows], "cuda") for rows in (400, 1600, 800)] * 20

    def program():
        for rows in counts:
            kernel(rows, x, out)

    by_kernel = by_cupti(program, "sums").reshape(-1, 2).T
    with tl_trace.capture(samples=False) as trace:
        program()
    for index, (described, own) in enumerate(zip(trace.data.kernels, by_kernel, strict=True)):
        durations = trace.data.durations_of(index)
        assert (numbers := set(durations["twin"].tolist()) - {described.timing_twin})
        for number in numbers:
            ran = durations.take((durations["twin"] == number) & (durations["index"] > 0))
            undisturbed = ran["total_ns"].mean() / (1 + described.twins[number].cost)
            assert undisturbed == pytest.approx(own[ran["index"]].mean(), rel=0.03, abs=1200)
        yield times_of(trace.data, index), own


def test_each_kernel_of_a_function_has_its_cost_and_total_among_unequal_launches():
    for times, own in unequal_launches(width=8192):
        assert times.total_ns == pytest.approx(own.sum(), rel=0.02) and times.bounded_share < 0.02


def test_a_total_is_a_bound_where_ranges_triple_a_tight_loop():
    """So few launches that take so long might have done other work."""
    for times, own in unequal_launches(width=512):
        assert times.bounded_share > 0.05 and times.least_ns.sum() < own.sum() < times.total_ns
        assert times.median_ns == pytest.approx(np.median(own), abs=1200)
