"""Measurements with known answers. They need the GPU to themselves."""

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch

import tl_trace
from examples.gemm import gemm
from tests.kernels import GPU_SPIN, ints, rows, spin, traced

pytestmark = pytest.mark.gpu


def spinning(blocks):
    @T.prim_func
    def main(Ns: T.Tensor((1,), "int64")):
        with T.Kernel(blocks, threads=1024, prelude=GPU_SPIN), T.trace("spin"):
            spin(Ns[0])

    return main


@pytest.mark.parametrize("ns", [100_000, 5_000_000_000])
def test_a_spin_reads_its_length(ns):
    trace = traced(spinning(8), torch.tensor([ns], device="cuda"))
    assert trace.spans["duration_ns"].to_pylist() == pytest.approx([ns] * 64, rel=0.01)


@pytest.mark.parametrize("mode", ["timeline", "stats"])
def test_a_loop_around_the_users_own_function_reads_each_turn(mode):
    @T.prim_func
    def main(Ns: T.Tensor((1,), "int64")):
        with T.Kernel(1, threads=64, prelude=GPU_SPIN):
            for k in T.serial(40):
                with T.trace("spin"):
                    spin(Ns[0] + 1000 * k)

    wanted = [100_000 + 1000 * k for k in range(40)]
    trace = traced(main, torch.tensor(wanted[:1], device="cuda"), mode=mode)
    totals, ghz = trace.data.totals, trace.data.launches["clock_ghz"][0]
    found = totals["count"][0], totals["cycles"][0] / ghz, totals["min"][0] / ghz, totals["max"][0] / ghz
    assert found == pytest.approx((40, sum(wanted), wanted[0], wanted[-1]), rel=0.01)
    assert mode == "stats" or trace.spans["duration_ns"].to_pylist() == pytest.approx(wanted, rel=0.01)


def test_narrow_readings_cross_the_wrap():
    @T.prim_func
    def main(Out: T.Tensor((1,), "int32")):
        with T.Kernel(
            1, threads=32, prelude=GPU_SPIN + "namespace tl { __device__ int nap() { return spin(1000000); } }"
        ):
            for i in T.serial(2600):
                with T.trace("nap", payload=i):
                    T.call_extern("int32", "tl::nap")
            Out[0] = 1

    trace = traced(main, ints([0], "cuda"))
    assert trace.data.writers["cycles"][0] > 2**32 and trace.data.kernels[0].notes == ()
    assert trace.spans["duration_ns"].to_pylist() == pytest.approx([1_000_000] * 2600, rel=0.05)
    assert (np.diff(trace.spans["start_ns"]) > 0).all()


def chain(n):
    @T.prim_func
    def main(X: T.Tensor((32,), "float32"), a: T.float32):
        with T.Kernel(1, threads=32):
            thread = T.get_thread_binding()
            x = T.alloc_var("float32", init=X[thread])
            for _ in T.serial(64):
                with T.trace("before"):
                    for _ in T.unroll(16):
                        x = x * a + a
                with T.trace("chain"):
                    for _ in T.unroll(n):
                        x = x * a + a
                with T.trace("after"):
                    for _ in T.unroll(16):
                        x = x * a + a
            X[thread] = x

    return main


def test_a_chain_reads_linear_and_its_neighbours_flat():
    lengths = np.array([16, 32, 64, 128, 256])
    traces = [traced(chain(int(n)), torch.ones(32, device="cuda"), 0.5) for n in lengths]
    median = {
        name: np.array([np.median([r["cycles"] for r in rows(t, name)]) for t in traces])
        for name in ("before", "chain", "after")
    }
    slope, offset = np.polyfit(lengths, median["chain"], 1)
    assert slope == pytest.approx(4, rel=0.02), median  # the latency of an FMA
    assert median["chain"] == pytest.approx(slope * lengths + offset, rel=0.02, abs=10)
    assert np.ptp(median["before"]) <= 10 and np.ptp(median["after"]) <= 10, median


def test_a_barrier_reads_the_time_that_it_blocked():
    @T.prim_func
    def main(Out: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=256, prelude=GPU_SPIN):
            for _ in T.serial(8):
                spin(T.get_thread_binding() // 128 * 20_000)
                T.sync_threads()
            Out[0] = 1

    trace = traced(main, ints([0], "cuda"), detail="auto")
    early, late = ([row["duration_ns"] for row in rows(trace, "block barrier", warp=warp)] for warp in (0, 4))
    assert early == pytest.approx([20_000] * 8, rel=0.03) and max(late) < 200


def test_the_extent_agrees_with_cupti_and_later_waves_start_later():
    kernel = tilelang.compile(gemm(), out_idx=[2])
    a, b = torch.randn(2, 4096, 4096, dtype=torch.float16, device="cuda")
    with tl_trace.capture(host=True) as trace:
        for _ in range(5):
            kernel(a, b).cpu()
    host, launches = trace.data.host, trace.data.launches
    own = host.take(host["name"] == "main_kernel")
    assert launches["duration_ns"] == pytest.approx(own["duration_ns"], rel=0.02, abs=3000)
    assert (own["start_ns"] <= launches["start_ns"]).all() and trace.data.run.host_uncertainty_ns < 4000
    assert (host["kind"] == "memcpy").sum() == 5
    writers = trace.data.writers
    first = writers.take((writers["launch"] == 4) & (writers["warp"] == 4))
    for sm in np.unique(first["sm"]):
        on_sm = first.take(first["sm"] == sm)
        order = np.argsort(on_sm["origin_ns"])
        ends = (on_sm["origin_ns"] + on_sm["cycles"] * on_sm["ns_per_cycle"])[order]
        assert len(order) >= 3 and (on_sm["origin_ns"][order][1:] > ends[:-1] - 64).all()
        assert (np.diff(on_sm["block"][order]) > 0).all()


def test_a_flag_is_not_read_before_it_is_written():
    blocks = 64

    @T.prim_func
    def main(Flags: T.Tensor((blocks + 1,), "int32")):
        with T.Kernel(blocks, threads=1) as block:
            tries = T.alloc_var("int32", init=0)
            while T.atomic_load(Flags[block], "acquire") == 0 and tries < 1_000_000:
                tries += 1
            with T.trace("pass on"):
                T.atomic_store(Flags[block + 1], 1, "release")

    trace = traced(main, ints([1] + [0] * blocks, "cuda"))
    spans = rows(trace, "pass on")
    assert len({row["sm"] for row in spans}) > 32
    assert np.diff([row["start_ns"] for row in spans]).min() > -2 * 32
