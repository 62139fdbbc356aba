"""One of torch's CUDA graphs that holds TileLang's launches, and how it is changed and put back as it was."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from tl_trace.data.record_format import LaunchFields
from tl_trace.devices import DeviceError
from tl_trace.recording import graph_nodes
from tl_trace.recording.graph_nodes import KernelNode
from tl_trace.twins.compiled_kernels import CompiledFunction

NO_FIELDS = LaunchFields()
_FIRST_MEMBERS = ctypes.c_void_p * 4  # of at::cuda::CUDAGraph


@dataclass(eq=False)
class CapturedLaunch:
    compiled: CompiledFunction
    kernel: int  # within its function
    shape: tuple[int, ...]  # empty where the function has no twins
    node: KernelNode | None = None
    stock: tuple[int, int] = 0, 0  # what `KernelNode.load` gave for the user's own build


@dataclass(eq=False)
class FollowedGraph:
    device: Any
    capture_stream: int  # the one that its capture began on
    handle: int
    launches: list[CapturedLaunch] = field(default_factory=list)
    clone: int = 0
    problem: str = ""  # why its replays can only be counted
    replays: dict[Any, Any] = field(default_factory=dict)  # how each open session traces them
    set_by: Any = None  # whose twins and addresses the clone holds
    traced_by: Any = None  # whose twins and addresses the instantiated graph holds
    streams: set[int] = field(default_factory=set)  # of its replays while traced or slowed
    untraced_replays: set[object] = field(default_factory=set)  # the calls that have not returned; they take no lock
    thread: int = field(default_factory=threading.get_ident)
    pauses_gc: bool = False
    lock: Any = field(default_factory=threading.RLock)

    def update(self, graph: Any, traced_by: Any) -> None:
        """Ctrl-C may come before or after the driver's call, so from the start the graph counts as holding twins."""
        slowed.add(self)
        before, self.traced_by = self.traced_by, traced_by or self.traced_by
        try:
            graph_nodes.update(executable_of(graph), self.clone)
        except DeviceError:
            self.traced_by = before
            raise
        self.traced_by = self.set_by = traced_by

    def restore(self, graph: Any) -> None:
        """Puts the user's own builds back."""
        with self.lock:
            if self.traced_by is not None:
                with self.device.current():
                    self.set_to_stock()
                    self.update(graph, None)

    def renew(self, graph: Any, traced_by: Any = None, nap: float = 0) -> None:
        """Instantiates an updated graph anew, as a node whose kernel was ever changed stays about 0.25 µs slower.

        Replays go on meanwhile. If it fails, as for want of memory, the graph is still right. One that runs on several
        streams is left as it is: CUDA keeps its replays apart only while they are of one instantiated graph.
        One that holds twins needs its lock held throughout. `nap` lets the program in, where we share its core.
        """
        with suppress(DeviceError), self.device.current():
            with self.lock:
                if not (self._may_renew(traced_by) and self.set_by is traced_by):
                    return
                if traced_by is None:  # a window in which it did not run has left twins in the clone
                    self.set_to_stock()
                flags, copy = graph_nodes.flags_of(executable_of(graph)), graph_nodes.clone(self.clone)
            try:
                time.sleep(nap)
                spare = graph_nodes.instantiate(copy, flags)
                time.sleep(nap)
            finally:
                graph_nodes.destroy(copy)
            with self.lock, suppress(DeviceError):
                if self._may_renew(traced_by):
                    spare = exchange_executable(graph, spare)
                    slowed.discard(self)
            earlier = self.untraced_replays.copy()
            while earlier & self.untraced_replays:
                time.sleep(0.001)
            graph_nodes.destroy_executable(spare)  # not after Ctrl-C, when it may be either

    def _may_renew(self, traced_by: Any) -> bool:
        return self in slowed and self.traced_by is traced_by and len(self.streams) < 2

    def stream(self) -> int:
        """The one that a replay goes to now."""
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def replay_untraced(self, graph: Any, original: Callable[[Any], Any]) -> Any:
        if self.traced_by is not None:
            with suppress(DeviceError):  # the replay itself will tell of a fault
                self.restore(graph)
        if self in slowed:
            self.streams.add(self.stream())
        call = object()
        try:
            self.untraced_replays.add(call)
            return original(graph)
        finally:
            self.untraced_replays.discard(call)

    def set_to_stock(self) -> None:
        self.set_by = None
        for launch in self.launches:
            if launch.node is not None:
                launch.node.set(launch.stock, NO_FIELDS)

    def drop_clone(self) -> None:
        """A clone holds on to what its nodes use, such as NCCL's communicators."""
        copy, self.clone = self.clone, 0
        slowed.discard(self)
        if copy:
            graph_nodes.destroy(copy)


slowed: set[FollowedGraph] = set()  # by an update, until they are renewed


def executable_of(graph: Any) -> int:
    return torch._C._CUDAGraph.raw_cuda_graph_exec(graph)


def exchange_executable(graph: Any, new: int) -> int:
    """Has torch replay and own another instantiated graph, and gives the old one.

    torch has no call for that, and only its own replay advances a graph's random numbers. So this writes the member
    that `raw_cuda_graph_exec` reads, in the C++ object that pybind11 points to from behind the Python object's head.
    """
    if type(torch._C._CUDAGraph).__name__ == "pybind11_type":
        own = ctypes.POINTER(_FIRST_MEMBERS).from_address(id(graph) + object.__basicsize__).contents
        old = executable_of(graph)
        for at in [at for at, member in enumerate(own) if member == old]:  # another may be stale, with that address
            own[at] = new
            if executable_of(graph) == new:
                return old
            own[at] = old
    raise DeviceError("this torch keeps its graphs in another way")
