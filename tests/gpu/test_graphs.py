"""Replays of CUDA graphs: exact counts, true times, and the user's own builds afterwards."""

import threading

import pytest
import tilelang
import tilelang.language as T
import torch

import tl_trace
from examples.gemm import gemm
from tests.kernels import GPU_SPIN, chained, ints, payloads, spin
from tl_trace.api.capture import recording
from tl_trace.data.launch_times import times_of
from tl_trace.data.options import Options
from tl_trace.recording import graph_capture
from tl_trace.recording.followed_graph import executable_of
from tl_trace.recording.session import Session

pytestmark = pytest.mark.gpu


def ticking():
    size = T.dynamic("size")

    @T.prim_func
    def tick(Count: T.Tensor((size,), "int32")):
        with T.Kernel(size, threads=1, prelude=GPU_SPIN) as block:
            with T.trace("tick", payload=Count[block]):
                spin(5000)
                Count[block] += 1

    return tilelang.compile(tick)


def captured(work, **options):
    graph = torch.cuda.CUDAGraph(**options)
    with torch.cuda.graph(graph):
        work()
    return graph


def notes(trace):
    return " ".join(map(str, (*trace.data.run.notes, *(n for kernel in trace.data.kernels for n in kernel.notes))))


@pytest.mark.parametrize("mode, buffer", [("timeline", "global"), ("stats", "global"), ("timeline", "shared")])
def test_every_replay_is_counted_and_timed(mode, buffer):
    kernel, count = ticking(), ints([0, 0], "cuda")
    with tl_trace.capture(mode=mode, buffer=buffer) as trace:
        graph = captured(lambda: kernel(count))
        for _ in range(2000):
            graph.replay()
    times, kept = times_of(trace.data, 0), trace.launches["index"].to_pylist()
    assert (trace.data.kernels[0].launch_count, times.count.sum()) == (2000, 2000), notes(trace)
    assert 5000 <= times.median_ns < 7000 and kept[:40] == list(range(40)) and kept[-1] > 1000
    assert {"light", "detailed"} <= set(trace.launches["twin"].to_pylist())
    assert payloads(trace, "tick", block=1) == (kept if mode == "timeline" else [])
    with tl_trace.capture() as later:
        graph.replay()
    assert count.tolist() == [2001, 2001] and later.launches.num_rows == 0
    assert "captured before tracing" in notes(later)


def test_launches_chooses_among_replays():
    kernel, count = ticking(), ints([0], "cuda")
    with tl_trace.capture(launches="100:110") as trace:
        kernel(count)
        graph = captured(lambda: [kernel(count) for _ in range(3)])
        for _ in range(50):
            graph.replay()
    assert trace.data.kernels[0].launch_count == 151
    assert trace.launches["index"].to_pylist() == payloads(trace, "tick") == list(range(100, 110))


def test_graphs_that_never_run_take_no_memory_and_large_ones_are_counted_exactly():
    kernel, count = ticking(), ints([0] * 256, "cuda")
    with tl_trace.capture(memory="1MiB") as trace:
        graphs = {
            n: captured(lambda n=n: [(kernel(count[:n]), count.add_(0)) for _ in range(600)]) for n in (256, 64, 8)
        }
        for _ in range(11):
            graphs[8].replay()
    assert trace.data.kernels[0].launch_count == times_of(trace.data, 0).count.sum() == count[0].item() == 6600
    assert set(trace.launches["grid_x"].to_pylist()) == {8} and trace.launches.num_rows > 100
    assert payloads(trace, "tick", block=7) == trace.launches["index"].to_pylist()


@pytest.mark.parametrize("keep_graph", [False, True])
def test_a_gemm_with_tma_gives_the_same_bits_and_random_numbers_go_on(keep_graph):
    kernel = tilelang.compile(gemm(1024, 1024, 1024), out_idx=[2])
    a, out = torch.randn(1024, 1024, dtype=torch.float16, device="cuda"), []
    expected, noise = kernel(a, a), []
    with tl_trace.capture() as trace:
        graph = captured(lambda: out.extend([kernel(a, a), torch.rand(1, device="cuda")]), keep_graph=keep_graph)
        for _ in range(30):
            out[0].zero_()
            graph.replay()
            assert torch.equal(out[0], expected)
            noise.append(out[1].item())
    out[0].zero_()
    graph.replay()
    assert torch.equal(out[0], expected) and len(set(noise)) == 30
    assert trace.launches.num_rows == 30 and trace.data.kernels[0].slowdown is not None, notes(trace)


@pytest.mark.parametrize("keep_graph", [False, True])
def test_a_renewed_graph_draws_the_same_random_numbers_and_can_be_captured_again(keep_graph):
    kernel, count, noise = ticking(), ints([0], "cuda"), torch.zeros(1, device="cuda")

    def work():
        noise.uniform_()
        for _ in range(100):
            kernel(count)

    def draws(graph, times):
        return [(graph.replay(), noise.item())[1] for _ in range(times)]

    work()
    plain = captured(work, keep_graph=keep_graph)
    torch.manual_seed(0)
    expected = draws(plain, 20)
    count.zero_()
    with tl_trace.capture() as trace:
        graph = captured(work, keep_graph=keep_graph)
        torch.manual_seed(0)
        drawn, first = draws(graph, 1), executable_of(graph)
        drawn += draws(graph, 14)
        routine = executable_of(graph)
    assert first != routine != executable_of(graph)
    assert drawn + draws(graph, 5) == expected and len(set(expected)) == 20
    assert (times_of(trace.data, 0).count.sum(), count.item()) == (1500, 2000), notes(trace)
    graph.reset()
    with torch.cuda.graph(graph):
        kernel(count)
    graph.replay()
    assert count.item() == 2001


def test_kernels_that_overlap_by_programmatic_launch_and_in_branches():
    chain, tick, side = tilelang.compile(chained(50_000)), ticking(), torch.cuda.Stream()
    out, count = ints([0, 0], "cuda"), ints([0], "cuda")

    def work():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            tick(count)
        chain(out.zero_())
        torch.cuda.current_stream().wait_stream(side)

    with tl_trace.capture() as trace:
        graph = captured(work)
        for _ in range(200):
            graph.replay()
    graph.replay()
    assert (out.tolist(), count.item()) == ([1, 2], 201)
    assert [times_of(trace.data, at).count.sum() for at in range(3)] == [200] * 3, notes(trace)


def test_a_graph_whose_handle_the_program_takes_is_left_alone():
    kernel, count = ticking(), ints([0], "cuda")
    with tl_trace.capture() as trace:
        graph = captured(lambda: kernel(count))
        graph.replay()
        graph.raw_cuda_graph_exec()
        graph.replay()
    assert (trace.data.kernels[0].launch_count, trace.launches.num_rows, count.item()) == (2, 1, 2)
    assert "raw handle" in notes(trace)


def test_windows_of_a_paused_program_trace_graphs_from_its_start():
    kernel, count, done = ticking(), ints([0] * 4, "cuda"), threading.Event()

    def serve():
        for _ in range(200_000):
            graph.replay()
            torch.cuda.current_stream().synchronize()
            if done.is_set():
                return

    with recording(Session(Options(), paused=True), whole_program=True) as paused:
        graph = captured(lambda: [kernel(count) for _ in range(20)])
        (server := threading.Thread(target=serve)).start()
        try:
            for _ in range(3):
                with recording(Session(Options()), whole_program=True) as window:
                    done.wait(0.2)
                seen = payloads(window, "tick", block=0)
                assert [tick - seen[0] for tick in seen] == window.launches["index"].to_pylist() != []
                assert window.data.kernels[0].launch_count == times_of(window.data, 0).count.sum()
                assert graph_capture.followed[graph].traced_by is None
                worn = executable_of(graph)
                graph_capture.renew_all()
                assert executable_of(graph) != worn
        finally:
            done.set()
            server.join()
    assert not paused.data.kernels
