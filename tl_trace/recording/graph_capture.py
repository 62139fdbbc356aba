"""Follows the capture of torch's CUDA graphs, so that their replays can be traced.

A launch under capture goes to the light twin, whose host stub tells its shape. Its node is then set to the user's own
build, and the graph is cloned before torch instantiates it. So the program's graph is as it would be untraced, until a
session changes nodes of the clone and updates the instantiated graph from that.
"""

import gc
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tl_trace import devices
from tl_trace.devices import DeviceError
from tl_trace.recording import graph_nodes
from tl_trace.recording.followed_graph import NO_FIELDS, CapturedLaunch, FollowedGraph, slowed
from tl_trace.recording.graph_nodes import KernelNode
from tl_trace.twins.builder import TwinSet
from tl_trace.twins.compiled_kernels import CompiledFunction

_LONGEST_CAPTURE = 600  # seconds; it may have twins to build


class _Thread(threading.local):
    unfound: tuple[FollowedGraph, CapturedLaunch, TwinSet, int] | None = None  # the launch whose node comes next


open: dict[int, FollowedGraph] = {}  # those being captured, by handle
followed: "weakref.WeakKeyDictionary[Any, FollowedGraph]" = weakref.WeakKeyDictionary()  # by torch's graph
gate = threading.RLock()  # held while a capture begins
_this_thread = _Thread()


def renew_all(has_time: Callable[[], bool] = lambda: True, nap: float = 0) -> None:
    """Makes the graphs that were traced as fast as they were before. The next call takes those that are left."""
    for graph, own in list(followed.items()):
        if own in slowed and has_time():
            own.renew(graph, nap=nap)
            time.sleep(nap)


@contextmanager
def between_captures() -> Iterator[None]:
    """Waiting for a whole device would invalidate another thread's capture, so that waits for this, and this for it."""
    with gate:
        deadline = time.monotonic() + _LONGEST_CAPTURE
        while any(each.thread != threading.get_ident() for each in list(open.values())) and time.monotonic() < deadline:
            time.sleep(0.001)
        yield


def began(graph: Any) -> None:
    forget(graph)
    device, stream = devices.current("cuda"), torch.cuda.current_stream().cuda_stream
    own = followed[graph] = FollowedGraph(device, stream, stream)
    weakref.finalize(graph, own.drop_clone).atexit = False
    try:
        if device.target != "cuda" or not hasattr(torch._C._CUDAGraph, "raw_cuda_graph_exec"):
            raise DeviceError("that needs CUDA and torch 2.9")
        own.handle = graph_nodes.capture_state(stream)[0]
    except DeviceError as error:
        own.problem = str(error)
    # Building twins makes much garbage. Collecting an old module or graph now would invalidate the capture.
    own.pauses_gc = gc.isenabled() or any(other.pauses_gc for other in open.values())
    gc.disable()
    open[own.handle] = own


def add_node(
    compiled: CompiledFunction, twins: TwinSet | None, kernel: int, shape: tuple[int, ...], stream: int
) -> bool:
    """Notes a launch that is about to be captured. False if its graph is none that we follow."""
    find_node()
    known = [each for each in open.values() if each.capture_stream == stream or each.problem]
    own = known[0] if known else open.get(graph_nodes.capture_state(stream)[0]) if open else None
    if own is not None and all(shape[:3]):
        own.launches.append(launch := CapturedLaunch(compiled, kernel, shape))
        _this_thread.unfound = (own, launch, twins, stream) if twins and not own.problem else None
    return own is not None


def find_node() -> None:
    """Once a launch has been captured, sets its node to the user's own build."""
    if _this_thread.unfound is None:
        return
    (own, launch, twins, stream), _this_thread.unfound = _this_thread.unfound, None
    try:
        with own.device.current():
            (handle,) = graph_nodes.capture_state(stream)[1]
            node = KernelNode(handle, twins.light.layouts[launch.kernel], launch.shape[:3])
            for twin in filter(None, (twins.light, twins.bare, *twins.detailed)):  # now, and not during a replay
                node.load(twin.kernel.adapter, twin.layouts[launch.kernel], own.device)
            launch.stock = node.load(twins.stock, None, own.device)
            node.set(launch.stock, NO_FIELDS)
        launch.node = node
    except Exception as error:  # the node keeps the light twin, which records nothing
        own.problem = str(error)


def ending(graph: Any) -> None:
    own = followed.get(graph)
    if own is None or open.get(own.handle) is not own or own.problem or not any(each.node for each in own.launches):
        return
    try:
        with own.device.current():
            graph_nodes.join_ends(own.capture_stream)
            own.clone = graph_nodes.clone(own.handle)
            for launch in own.launches:
                if launch.node is not None:
                    launch.node.move_to(own.clone)
    except DeviceError as error:
        own.problem = str(error)


def ended(graph: Any) -> None:
    own = followed.get(graph)
    if own is not None and open.get(own.handle) is own:
        del open[own.handle]
        if own.pauses_gc and not open:
            gc.enable()


def give_up(graph: Any, problem: str, renew: bool = False) -> None:
    """From now on the graph's replays are only counted."""
    if (own := followed.get(graph)) is not None:
        with own.lock:
            own.problem = own.problem or problem
            own.restore(graph)
            if renew:
                own.renew(graph)
            own.drop_clone()


def hand_over(graph: Any) -> None:
    """An update from our clone would undo what the program does with its graph's handle."""
    give_up(graph, "the program took its raw handle", renew=True)


def instantiating(graph: Any) -> None:
    """torch is about to do that, from a graph that holds the user's own builds."""
    if (own := followed.get(graph)) is not None:
        with own.lock:
            own.restore(graph)
            slowed.discard(own)


def leave_in_child() -> None:
    """A forked process has neither its parent's graphs nor its other threads."""
    global gate
    if any(each.pauses_gc for each in open.values()):
        gc.enable()
    for own in followed.values():
        own.clone = 0
    gate = threading.RLock()
    open.clear()
    followed.clear()
    slowed.clear()


def forget(graph: Any) -> None:
    ended(graph)
    give_up(graph, "it was reset")
    followed.pop(graph, None)
