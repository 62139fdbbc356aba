"""Graphs' counts, buffers and timers, with the CPU target's kernels in place of a graph's nodes."""

import ctypes
import gc
import threading
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import tilelang
import tilelang.language as T
import torch

import tl_trace
from tests.kernels import build, ints, payloads
from tl_trace.api.capture import recording
from tl_trace.data.launch_times import times_of
from tl_trace.data.options import Options
from tl_trace.data.record_format import ADDRESSES, LAUNCH_FIELDS
from tl_trace.decoding.slots import Plan
from tl_trace.devices import CPU, DeviceError
from tl_trace.recording import followed_graph, graph_capture, graph_nodes, graph_replays
from tl_trace.recording.acquire import this_thread
from tl_trace.recording.session import Session
from tl_trace.twins import compiled_kernels


@T.prim_func
def tick(Count: T.Tensor((2,), "int32")):
    with T.Kernel(2, threads=1) as block, T.trace("tick", payload=Count[block]):
        Count[block] += 1


class Node:
    def __init__(self, stock):
        self.next = stock, None

    def load(self, adapter, layout, device):
        return adapter, 0

    def set(self, build, fields):
        self.next = build[0], fields


class Executable:
    """As in CUDA, a change to a clone takes effect at the next update, and a node with another kernel stays slower."""

    def __init__(self, clone, flags=0):
        self.launches, self.slowed, self.is_destroyed = [node.next for node in clone], set(), False

    def update(self, clone):
        before, self.launches = self.launches, [node.next for node in clone]
        self.slowed |= {at for at, (build, _) in enumerate(before) if build is not self.launches[at][0]}

    def destroy(self):
        assert not self.is_destroyed
        self.is_destroyed = True


class Graph:
    def __init__(self, kernel, nodes):
        self.count, self.stock, self.updates = ints([0, 0], "cpu"), kernel.adapter, 0
        self.nodes = [Node(self.stock) for _ in range(nodes)]
        self.executable = Executable(self.nodes)
        compiled = compiled_kernels.of_adapter(self.stock)
        launches = [followed_graph.CapturedLaunch(compiled, 0, (2, 1, 1), node, (self.stock, 0)) for node in self.nodes]
        graph_capture.followed[self] = followed_graph.FollowedGraph(CPU, 0, 0, launches, clone=self.nodes)

    def for_update(self):
        self.updates += 1
        return self.executable

    def exchange(self, new):
        old, self.executable = self.executable, new
        return old

    def replay(self):
        assert not self.executable.is_destroyed
        for adapter, fields in self.executable.launches:
            this_thread.caller.function = SimpleNamespace(fields=lambda *launch, fields=fields: fields)
            vars(adapter)["cython_wrapper"].forward([self.count])
            this_thread.caller.function = None

    @property
    def is_stock(self):
        return all(build is self.stock for build, _ in self.executable.launches)


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setattr(followed_graph, "executable_of", Graph.for_update)
    monkeypatch.setattr(followed_graph, "exchange_executable", Graph.exchange)
    monkeypatch.setattr(graph_nodes, "update", Executable.update)
    monkeypatch.setattr(graph_nodes, "instantiate", Executable)
    monkeypatch.setattr(graph_nodes, "destroy_executable", Executable.destroy)
    monkeypatch.setattr(graph_nodes, "flags_of", lambda executable: 0)
    monkeypatch.setattr(graph_nodes, "clone", copy_of)
    monkeypatch.setattr(graph_nodes, "destroy", lambda clone: None)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: CPU.stream(), raising=False)
    monkeypatch.setattr(graph_replays, "_RECORDS_SECONDS", 60)
    monkeypatch.setattr(CPU, "index", 0, raising=False)
    return build(tick, "cpu")


def copy_of(clone):
    return [SimpleNamespace(next=node.next) for node in clone]


def replayed(graph, times, **options):
    with recording(session := Session(Options.parse(**options))) as trace:
        for _ in range(times):
            graph_replays.replay(session, graph, Graph.replay)
    return trace


def in_a_window(*graphs):
    with recording(window := Session(Options()), whole_program=True):
        graph_replays.set_up_all(window)
        for graph in graphs:
            graph_replays.replay(window, graph, Graph.replay)


@pytest.mark.parametrize("nodes, replays", [(1, 3000), (17, 100), (600, 20)])
def test_every_launch_is_counted_and_timed_and_the_kept_have_their_own_records(kernel, nodes, replays):
    graph = Graph(kernel, nodes)
    trace = replayed(graph, replays)
    assert (
        trace.data.kernels[0].launch_count == times_of(trace.data, 0).count.sum() == graph.count[0] == nodes * replays
    )
    kept = trace.launches["index"].to_pylist()
    assert payloads(trace, "tick", block=1) == kept and len(kept) >= 256 and kept[-1] > nodes * replays / 2
    assert graph.is_stock and (nodes > 17 or graph.updates < 0.7 * replays)


def test_launches_chooses_among_replays(kernel):
    trace = replayed(Graph(kernel, 3), 50, launches="100:110")
    assert trace.launches["index"].to_pylist() == payloads(trace, "tick", block=0) == list(range(100, 110))
    assert trace.data.kernels[0].launch_count == 150


def test_a_graph_that_cannot_be_updated_still_runs_and_is_counted(kernel, monkeypatch):
    def refuse(graph, clone):
        raise DeviceError("no update")

    monkeypatch.setattr(graph_nodes, "update", refuse)
    graph = Graph(kernel, 2)
    (described,) = replayed(graph, 5).data.kernels
    assert described.launch_count == graph.count[0] == 10 and "no update" in " ".join(map(str, described.notes))


def test_a_graph_is_as_fast_as_a_new_one_in_routine_replays_and_afterwards(kernel):
    graph = Graph(kernel, 100)
    with recording(session := Session(Options())):
        for _ in range(4):  # the last keeps no records
            graph_replays.replay(session, graph, Graph.replay)
        worn = graph.executable
        assert len(worn.slowed) == 100
        for _ in range(12):
            graph_replays.replay(session, graph, Graph.replay)
        assert worn.is_destroyed and not graph.is_stock and len(graph.executable.slowed) < 10
    assert graph.is_stock and not graph.executable.slowed and not graph.executable.is_destroyed


def test_a_graph_whose_handle_the_program_takes_is_as_fast_as_a_new_one(kernel):
    graph = Graph(kernel, 3)
    with recording(session := Session(Options())):
        graph_replays.replay(session, graph, Graph.replay)
        graph_capture.hand_over(graph)
        handed = graph.executable
        graph_replays.replay(session, graph, Graph.replay)
    assert graph.executable is handed and graph.is_stock and not (handed.slowed or handed.is_destroyed)


@pytest.mark.parametrize("fault", [(graph_nodes, "instantiate"), (followed_graph, "exchange_executable")])
def test_a_graph_that_cannot_be_renewed_is_still_traced_and_put_back(kernel, monkeypatch, fault):
    def refuse(*args):
        raise DeviceError("out of memory")

    monkeypatch.setattr(*fault, refuse)
    graph = Graph(kernel, 100)
    first, trace = graph.executable, replayed(graph, 16)
    assert times_of(trace.data, 0).count.sum() == 1600
    assert graph.executable is first and graph.is_stock and not first.is_destroyed


def test_a_graph_that_runs_on_two_streams_keeps_its_executable(kernel, monkeypatch):
    graph, streams = Graph(kernel, 100), iter([1, 2] * 8)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: next(streams))
    first = graph.executable
    replayed(graph, 16)
    assert graph.executable is first and graph.is_stock


def test_a_graph_that_takes_a_second_stream_after_a_window_keeps_its_executable(kernel, monkeypatch):
    with recording(paused := Session(Options(), paused=True), whole_program=True):
        graph = Graph(kernel, 3)
        first = graph.executable
        in_a_window(graph)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: CPU.stream() + 1)
        graph_replays.replay(paused, graph, Graph.replay)
        graph_capture.renew_all()
    assert graph.executable is first


def test_graphs_left_for_want_of_time_are_renewed_after_a_window_in_which_they_did_not_run(kernel):
    with recording(Session(Options(), paused=True), whole_program=True):
        graphs, time_left = [Graph(kernel, 3) for _ in range(3)], iter([True])
        in_a_window(*graphs)
        graph_capture.renew_all(lambda: next(time_left, False))
        assert [len(graph.executable.slowed) for graph in graphs] == [0, 3, 3]
        in_a_window()
        graph_capture.renew_all()
        assert all(graph.is_stock and not graph.executable.slowed for graph in graphs) and not followed_graph.slowed


@pytest.mark.parametrize("owner, name", [(graph_nodes, "update"), (followed_graph, "exchange_executable")])
@pytest.mark.parametrize("takes_effect", [False, True])
def test_ctrl_c_leaves_a_graph_whole(kernel, monkeypatch, owner, name, takes_effect):
    def interrupted(*args):
        monkeypatch.setattr(owner, name, original)
        if takes_effect:
            original(*args)
        raise KeyboardInterrupt

    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, interrupted)
    graph = Graph(kernel, 100)
    with pytest.raises(KeyboardInterrupt):
        replayed(graph, 16)
    assert graph.is_stock and not graph.executable.is_destroyed


def test_the_member_that_torch_replays_is_exchanged_though_a_stale_one_has_its_address(monkeypatch):
    members = (ctypes.c_void_p * 4)(0x1000, 0x1000)
    graph = complex(np.uint64(ctypes.addressof(members)).view(np.float64))  # it too has a word behind its head
    monkeypatch.setattr(torch._C, "_CUDAGraph", torch._C.Graph)  # a class of pybind11's in every build
    monkeypatch.setattr(followed_graph, "executable_of", lambda graph: members[1])
    assert followed_graph.exchange_executable(graph, 0x2000) == 0x1000 and members[:2] == [0x1000, 0x2000]
    monkeypatch.setattr(followed_graph, "executable_of", lambda graph: 0x1000)
    with pytest.raises(DeviceError):
        followed_graph.exchange_executable(graph, 0x3000)
    assert members[:2] == [0x1000, 0x2000]


def test_an_executable_outlives_the_replay_that_is_launching_it(kernel):
    def slow_launch(graph):
        launched = graph.executable
        renewing.start()
        renewing.join(0.2)
        assert graph.executable is not launched and not launched.is_destroyed
        return launched

    renewing = threading.Thread(target=graph_capture.renew_all)
    with recording(paused := Session(Options(), paused=True), whole_program=True):
        graph = Graph(kernel, 3)
        in_a_window(graph)
        launched = graph_replays.replay(paused, graph, slow_launch)
        renewing.join()
    assert launched.is_destroyed and graph.is_stock and not graph.executable.slowed


def test_windows_of_a_paused_program_share_its_memory(kernel):
    with recording(Session(Options(), paused=True), whole_program=True) as paused:
        graph, held = Graph(kernel, 4), []
        for window in range(3):
            with tl_trace.capture():
                kernel(graph.count)
            trace = replayed(graph, 5)
            assert payloads(trace, "tick", block=0) == list(range(21 * window + 1, 21 * window + 21)) and graph.is_stock
            held.append(sum(block.nbytes for block in CPU._blocks.values()))
    assert len(set(held)) == 1 and not paused.data.kernels


def test_a_window_sets_graphs_up_beforehand_and_has_only_those_that_ran(kernel, monkeypatch):
    monkeypatch.setattr(graph_replays, "_RECORDS_SECONDS", 0)  # so one launch of each replay keeps records
    with recording(Session(Options(), paused=True), whole_program=True):
        graph, idle = Graph(kernel, 30), Graph(build(tick.with_attr("global_symbol", "idle"), "cpu"), 2)
        for window in range(2):
            with recording(session := Session(Options())) as trace:
                graph_replays.set_up_all(session)
                assert graph.is_stock and not any(node.next[0] is graph.stock for node in graph.nodes)
                for _ in range(40):
                    graph_replays.replay(session, graph, Graph.replay)
            (described,), kept = trace.data.kernels, trace.launches["index"].to_pylist()
            assert described.launch_count == times_of(trace.data, 0).count.sum() == 1200
            assert [index // 30 for index in kept] == list(range(40)) and len({index % 30 for index in kept}) > 20
            assert payloads(trace, "tick", block=0) == [1200 * window + index for index in kept]
            assert graph.is_stock and idle.is_stock and not idle.updates


def test_a_capture_of_other_kernels_leaves_the_outer_ones_records_alone(kernel):
    graph = Graph(kernel, 2)
    with recording(outer := Session(Options())) as trace:
        graph_replays.replay(outer, graph, Graph.replay)
        replayed(graph, 3, kernels="other")
        graph_replays.replay(outer, graph, Graph.replay)
    assert payloads(trace, "tick", block=0) == [0, 1, 8, 9]


def test_replays_while_a_window_closes_count_in_the_run_around_it(kernel):
    graph = Graph(kernel, 2)
    with recording(Session(Options())) as run, recording(window := Session(Options())) as trace:
        graph_replays.replay(window, graph, Graph.replay)
        window.close()
        for _ in range(3):
            graph_replays.replay(window, graph, Graph.replay)
    assert [each.data.kernels[0].launch_count for each in (trace, run)] == [2, 6] and graph.is_stock


def test_a_paused_program_frees_the_kernels_that_it_drops(monkeypatch):
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")  # or TileLang itself keeps them
    with recording(Session(Options(detail="markers"), paused=True), whole_program=True):
        kernel, count = tilelang.compile(tick, target="c"), ints([0, 0], "cpu")
        for _ in range(4):
            kernel(count)
        held = [weakref.ref(each) for each in (kernel.adapter, compiled_kernels.of_adapter(kernel.adapter))]
        del kernel
        gc.collect(), gc.collect()
        assert count[0] == 4 and [each() for each in held] == [None, None]


def test_a_plans_fields_fit_a_nodes_parameters():
    sizes = [8 if name in ADDRESSES else 4 for name in LAUNCH_FIELDS]
    layout = np.dtype([(name, f"u{size}") for name, size in zip(LAUNCH_FIELDS, sizes, strict=True)], align=True)
    first, packing = graph_nodes._packing(
        tuple((8 + layout.fields[name][1], layout[name].itemsize) for name in LAUNCH_FIELDS)
    )
    fields = Plan((9, 1, 1), range(9), 1, 5, 8).fields._replace(records=1 << 40, timer=1 << 41, launch_id=2**32 - 1)
    assert first == 8 and np.frombuffer(packing.pack(*fields), layout)[0].tolist() == fields
