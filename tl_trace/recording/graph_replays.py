"""Traces the replays of a followed graph.

A routine replay runs the light twins with timers alone, and costs the host one copy of those. In the others, some
nodes get a twin and a buffer as launches outside a graph would, and the graph is updated.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from tl_trace.data.model import Array
from tl_trace.data.notes import recording as notes
from tl_trace.data.record_format import LaunchFields
from tl_trace.devices import DeviceError
from tl_trace.recording import graph_capture, graph_nodes
from tl_trace.recording.graph_capture import FollowedGraph
from tl_trace.recording.memory_budget import Kept
from tl_trace.recording.session import Session
from tl_trace.recording.traced_function import LIGHT
from tl_trace.recording.traced_kernel import TracedKernel

_FIRST_LAUNCHES = 256  # a graph's first replays keep records until so many launches have; then those at powers of two
_MOST_RECORDED = 64  # launches of one replay, which bounds how long it is held up


def replay(session: Session, graph: Any, original: Callable[[Any], Any]) -> Any:
    own = graph_capture.followed.get(graph)
    if own is None:
        session.notes[notes.GraphCapturedEarlier()] = None
        return original(graph)
    session.turn_sampling()
    session.under_way.append(None)
    try:
        with own.lock:
            if session.closed:
                with suppress(DeviceError):
                    own.restore(graph)
                return original(graph)
            if session not in own.replays:
                own.replays[session] = _Replays(session, own)
            return own.replays[session].run(graph, original)
    finally:
        session.under_way.pop()


def restore_all(session: Session) -> None:
    """No graph holds an address of the session's afterwards."""
    for graph, own in list(graph_capture.followed.items()):
        if (replays := own.replays.pop(session, None)) and own.traced_by is replays:
            own.restore(graph)


class _Replays:
    """Those of one graph in one session."""

    def __init__(self, session: Session, own: FollowedGraph) -> None:
        self._session, self._own = session, own
        functions = {
            compiled: session.function(compiled) for compiled in {each.compiled: None for each in own.launches}
        }
        found = [(launch, functions[launch.compiled].kernels.get(launch.kernel)) for launch in own.launches]
        self._kernels = Counter(kernel for _, kernel in found if kernel)
        traced = {kernel for kernel in self._kernels if kernel.function.prepare()}
        self._nodes = [(launch, kernel) for launch, kernel in found if launch.node and kernel in traced]
        self._shapes = Counter((kernel, launch.shape) for launch, kernel in self._nodes)
        self._replays = self._next_recorded = 0
        self._timers: list[int] = []  # by node
        self._routine: list[bool] = []  # by node: whether it is set to the light twin, with no records
        self._builds: dict[tuple[TracedKernel, int, int], tuple[int, int]] = {}  # by kernel, twin and shared memory
        places = {kernel: (at, itertools.count()) for at, kernel in enumerate(self._kernels)}
        rows = [
            (kernel.number, next(places[kernel][1]), LIGHT, kernel.shape_number(launch.shape), places[kernel][0])
            for launch, kernel in self._nodes
        ]
        table = np.array(rows, np.int64).reshape(-1, 5)
        self._labels, self._first = table[:, :4], table[:, 4]  # the second is each node's place among `_kernels`
        for kernel in self._kernels:
            kernel.devices[own.device] = None
            if kernel.positions:
                kernel.notes[notes.GraphNotWatched()] = None

    def run(self, graph: Any, original: Callable[[Any], Any]) -> Any:
        session, own = self._session, self._own
        stream, labels, kept = torch._C._cuda_getCurrentRawStream(own.device.index), None, dict[int, Kept]()
        with session.lock:
            before = [kernel.launch_count for kernel in self._kernels]
            if self._nodes and not own.problem:
                session.under_way.append(None)  # a second one, as its nodes may run side by side
                try:
                    labels = self._prepare(graph, stream, before, kept)
                except Exception as error:  # the replay goes ahead, with the user's own builds
                    with suppress(DeviceError):
                        graph_capture.give_up(graph, str(error))
                finally:
                    session.under_way.pop()
            for (kernel, count), first in zip(self._kernels.items(), before, strict=True):
                kernel.launch_count, kernel.replays = first + count, kernel.replays + count
                if own.problem:
                    kernel.notes[notes.GraphOnlyCounted(own.problem)] = None
            session.launch_count += self._kernels.total()
        result = original(graph)
        if labels is not None:
            with session.lock:
                try:
                    session.timers_of(own.device).take_copy(stream, self._timers, labels, kept)
                except Exception as error:
                    session.notes[notes.LaunchUnrecorded(str(error))] = None
        return result

    def _prepare(self, graph: Any, stream: int, before: list[int], kept: dict[int, Kept]) -> Any:
        """Sets the graph up for this replay, and gives its launches' labels."""
        session, own = self._session, self._own
        self._timers = self._timers or session.timers_of(own.device).lasting(len(self._nodes))
        labels = self._labels.copy()
        labels[:, 1] += np.array(before)[self._first]
        count, self._replays = self._replays, self._replays + 1
        sampled = count * min(len(labels), _MOST_RECORDED) < _FIRST_LAUNCHES or not count & count - 1
        sampled = sampled and not session.options.launches
        if own.traced_by is not self:
            own.restore(graph)
            self._routine = [False] * len(labels)
        elif all(self._routine) and not sampled and self._pass_routine():
            return labels
        with own.device.current():
            self._set_nodes(labels, stream, sampled, kept)
            if not own.traced_by and _needs_instantiating(graph):
                graph.instantiate()
            graph_nodes.update(graph_capture.executable_of(graph), own.clone)
        self._next_recorded += _MOST_RECORDED * sampled
        own.traced_by = self
        graph_capture.updated.add(own)
        return labels

    def _pass_routine(self) -> bool:
        """Whether no launch of this replay needs more than a timer. If so, they are taken as made."""
        by_index = bool(self._session.options.launches)
        for (kernel, shape), launches in self._shapes.items():
            if not kernel.function.is_routine(
                (kernel.index, shape), kernel, self._kernels[kernel] if by_index else launches
            ):
                return False
        for (kernel, shape), launches in self._shapes.items():
            kernel.function.pass_routine((kernel.index, shape), launches)
        return True

    def _set_nodes(self, labels: Array, stream: int, sampled: bool, kept: dict[int, Kept]) -> None:
        session, device = self._session, self._own.device
        left = len(labels) if session.options.launches else _MOST_RECORDED
        for at, ((launch, kernel), index) in enumerate(zip(self._nodes, labels[:, 1].tolist(), strict=True)):
            assert launch.node is not None
            function, key, timer = kernel.function, (kernel.index, launch.shape), self._timers[at]
            kernel.launch_count = index
            may_wait = function.is_routine(key, kernel, 1)
            if left and (not may_wait or (sampled and (at - self._next_recorded) % len(labels) < _MOST_RECORDED)):
                twin, keep = function.choose(key, _size_of(launch.shape))
                launch_id = session.launch_id(number := session.launch_count + at)
                if keep and kernel.is_chosen(index):
                    if placed := kernel.place(twin, launch.shape, index, number, launch_id, device, stream):
                        kept[at] = placed
                if twin != LIGHT or at in kept:
                    launch.node.set(self._build(at, twin), kernel.fields(twin, kept.get(at), launch_id, timer))
                    self._routine[at], labels[at, 2], left = False, twin, left - 1
                    continue
            elif may_wait:
                function.pass_routine(key, 1)
            if not self._routine[at]:
                launch.node.set(self._build(at, LIGHT), LaunchFields(timer=timer))
                self._routine[at] = True

    def _build(self, at: int, twin: int) -> tuple[int, int]:
        launch, kernel = self._nodes[at]
        assert launch.node is not None
        if (key := (kernel, twin, launch.stock[1])) not in self._builds:
            built = kernel.function.twin(twin)
            self._builds[key] = launch.node.load(built.kernel.adapter, built.layouts[kernel.index], self._own.device)
        return self._builds[key]


def _size_of(shape: tuple[int, ...]) -> int:
    return (shape[0] * shape[1] * shape[2] + sum(shape[3:])).bit_length()


def _needs_instantiating(graph: Any) -> bool:
    """With keep_graph=True, torch does that at the first replay."""
    try:
        return not graph_capture.executable_of(graph)
    except RuntimeError:
        return True
