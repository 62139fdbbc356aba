"""Traces the replays of a followed graph.

A routine replay runs the light twins with timers alone, and costs the host one copy of those. In the others, some
nodes get a twin and a buffer as launches outside a graph would, and the graph is updated.
"""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any

import numpy as np

from tl_trace.data.model import Array
from tl_trace.data.notes import recording as notes
from tl_trace.data.record_format import LaunchFields
from tl_trace.devices import DeviceError
from tl_trace.recording import followed_graph, graph_capture
from tl_trace.recording.followed_graph import FollowedGraph
from tl_trace.recording.memory_budget import Kept
from tl_trace.recording.session import Session
from tl_trace.recording.traced_function import LIGHT
from tl_trace.recording.traced_kernel import TracedKernel

_FIRST_LAUNCHES = 256  # a graph's first replays keep records until so many launches have; then those at powers of two
_MOST_RECORDED = 64  # launches of one replay
_RECORDS_SECONDS = 0.001  # once a replay has been held up for so long, its other launches keep no records


def replay(session: Session | None, graph: Any, original: Callable[[Any], Any]) -> Any:
    """If the session closes meanwhile, the one around it takes the replay."""
    own = graph_capture.followed.get(graph)
    while session and (session := session.innermost_open) and not session.paused:
        if own is None:
            session.notes[notes.GraphCapturedEarlier()] = None
            break
        session.turn_sampling()
        session.under_way.append(None)
        try:
            with own.lock:
                if not session.closed:
                    return _replays_of(session, own).run(graph, original)
        finally:
            session.under_way.pop()
    return own.replay_untraced(graph, original) if own else original(graph)


def set_up_all(session: Session) -> None:
    """Does before a window opens what would hold up each graph's first replay in it. Only the clones change."""
    for _, own in list(graph_capture.followed.items()):  # which keeps each graph, and so its clone, alive
        with own.lock, suppress(DeviceError), own.device.current():  # the replay will try again, and tell
            if own.clone and not (own.problem or own.traced_by or own in graph_capture.open.values()):
                _replays_of(session, own).set_up()


def restore_all(session: Session) -> None:
    """No graph holds an address of the session's afterwards."""
    for graph, own in list(graph_capture.followed.items()):
        with own.lock:
            if replays := own.replays.pop(session, None):
                if own.set_by is replays:
                    own.set_by = None
                if own.traced_by is replays:
                    own.restore(graph)


def _replays_of(session: Session, own: FollowedGraph) -> "_Replays":
    return own.replays.get(session) or own.replays.setdefault(session, _Replays(session, own))


class _Replays:
    """Those of one graph in one session."""

    def __init__(self, session: Session, own: FollowedGraph) -> None:
        self._session, self._own = session, own
        functions = {
            compiled: session.function(compiled) for compiled in {each.compiled: None for each in own.launches}
        }
        found = [functions[launch.compiled].kernels.get(launch.kernel) for launch in own.launches]
        self._kernels = Counter(filter(None, found))
        traced = {kernel for kernel in self._kernels if kernel.function.prepare()}
        chosen = [launch.node and kernel in traced for launch, kernel in zip(own.launches, found, strict=True)]
        # Few objects and references by node: for hundreds of graphs, Python's collector took 10 ms to visit those.
        self._nodes = own.launches if all(chosen) else list(itertools.compress(own.launches, chosen))
        self._kernel_of = list(filter(None, itertools.compress(found, chosen)))
        self._shapes = Counter(zip(self._kernel_of, (launch.shape for launch in self._nodes), strict=True))
        self._replays = self._offered = 0  # launches that were offered records, a stretch of the nodes at a time
        self._timers = array("q")  # by node
        self._routine = bytearray()  # by node: whether it is set to the light twin, with no records
        self._builds: dict[tuple[TracedKernel, int, int], tuple[int, int]] = {}  # by kernel, twin and shared memory
        places = {kernel: (at, itertools.count()) for at, kernel in enumerate(self._kernels)}
        shapes = {each: at for at, each in enumerate(self._shapes)}
        rows = (
            (kernel.number, next(places[kernel][1]), LIGHT, shapes[kernel, launch.shape], places[kernel][0])
            for launch, kernel in zip(self._nodes, self._kernel_of, strict=True)
        )
        table = np.fromiter(itertools.chain.from_iterable(rows), np.int64).reshape(-1, 5)
        self._labels, self._first = table[:, :4], table[:, 4]  # the second is each node's place among `_kernels`
        self._has_run = False
        self._renewal_due = not session.is_window  # which takes milliseconds

    def _first_run(self) -> None:
        """Only now do the kernels get this graph's shapes, as many graphs never run."""
        self._has_run, numbers = True, [kernel.shape_number(shape) for kernel, shape in self._shapes]
        self._labels[:, 3] = np.array(numbers, np.int64)[self._labels[:, 3]]
        for kernel in self._kernels:
            kernel.devices[self._own.device] = None
            if kernel.positions:
                kernel.notes[notes.GraphNotWatched()] = None

    def set_up(self) -> None:
        """Sets every node of the clone to the light twin, with a timer. Its device must be current."""
        with self._session.lock:
            if not self._timers:
                self._timers.extend(self._session.timers_of(self._own.device).lasting(len(self._nodes)))
        self._own.set_by, self._routine = None, bytearray(len(self._nodes))
        if len(self._nodes) < len(self._own.launches):  # another session may have traced the others
            self._own.set_to_stock()
        for at in range(len(self._nodes)):
            self._set_routine(at)
        self._own.set_by = self

    def run(self, graph: Any, original: Callable[[Any], Any]) -> Any:
        session, own = self._session, self._own
        stream, labels, kept = own.stream(), None, dict[int, Kept]()
        with session.lock:
            if not self._has_run:
                self._first_run()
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
            elif own.traced_by is not None:  # by a session around this one
                with suppress(DeviceError):
                    own.restore(graph)
            for (kernel, count), first in zip(self._kernels.items(), before, strict=True):
                kernel.launch_count, kernel.replays = first + count, kernel.replays + count
                if own.problem:
                    kernel.notes[notes.GraphOnlyCounted(own.problem)] = None
            session.launch_count += self._kernels.total()
        result = original(graph)
        if labels is not None:
            with session.lock:
                try:
                    session.timers_of(own.device).take_copy(stream, self._timers.tolist(), labels, kept)
                except Exception as error:
                    session.notes[notes.LaunchUnrecorded(str(error))] = None
        return result

    def _prepare(self, graph: Any, stream: int, before: list[int], kept: dict[int, Kept]) -> Any:
        """Sets the graph up for this replay, and gives its launches' labels."""
        session, own = self._session, self._own
        own.streams.add(stream)
        labels = self._labels.copy()
        labels[:, 1] += np.array(before)[self._first]
        count, self._replays = self._replays, self._replays + 1
        sampled = self._offered < _FIRST_LAUNCHES or not count & count - 1
        sampled = sampled and not session.options.launches
        if own.traced_by is own.set_by is self and all(self._routine) and not sampled and self._pass_routine():
            if self._renewal_due:
                self._renewal_due = False
                own.renew(graph, self)
            return labels
        with own.device.current():
            if own.set_by is not self:
                self.set_up()
            own.set_by = None  # until the update, in case of Ctrl-C
            self._set_nodes(labels, stream, sampled, kept)
            if not own.traced_by and _needs_instantiating(graph):
                graph.instantiate()
            own.update(graph, self)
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
        offered = range(first := self._offered % len(labels), first + _MOST_RECORDED * sampled)
        in_a_hurry = not session.options.launches and (session.is_window or session.launch_count >= _FIRST_LAUNCHES)
        deadline = monotonic() + (_RECORDS_SECONDS if in_a_hurry else math.inf)
        indexes = labels[:, 1].tolist()
        for at, (launch, kernel, index) in enumerate(zip(self._nodes, self._kernel_of, indexes, strict=True)):
            assert launch.node is not None
            function, key, timer = kernel.function, (kernel.index, launch.shape), self._timers[at]
            kernel.launch_count = index
            may_wait = function.is_routine(key, kernel, 1)
            if left and (not may_wait or at in offered):
                self._offered += at in offered
                twin, keep = function.choose(key, _size_of(launch.shape))
                launch_id = session.launch_id(number := session.launch_count + at)
                if keep and kernel.is_chosen(index):
                    if placed := kernel.place(twin, launch.shape, index, number, launch_id, device, stream):
                        kept[at] = placed
                left = left if monotonic() < deadline else 0
                if twin != LIGHT or at in kept:
                    launch.node.set(self._build(at, twin), kernel.fields(twin, kept.get(at), launch_id, timer))
                    self._routine[at], labels[at, 2], left = False, twin, max(left - 1, 0)
                    continue
            elif may_wait:
                function.pass_routine(key, 1)
            if not self._routine[at]:
                self._set_routine(at)

    def _set_routine(self, at: int) -> None:
        node = self._nodes[at].node
        assert node is not None
        node.set(self._build(at, LIGHT), LaunchFields(timer=self._timers[at]))
        self._routine[at] = True

    def _build(self, at: int, twin: int) -> tuple[int, int]:
        launch, kernel = self._nodes[at], self._kernel_of[at]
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
        return not followed_graph.executable_of(graph)
    except RuntimeError:
        return True
