"""The CUDA driver's calls by which a kernel node of a graph is made to run another build of its kernel."""

import ctypes
import struct
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from tl_trace.data.record_format import LAUNCH_FIELDS, Layout
from tl_trace.devices import Device, DeviceError
from tl_trace.twins.occupancy import image_of

_REPLACE = 1  # CU_STREAM_SET_CAPTURE_DEPENDENCIES
_MOST_DYNAMIC_SHARED, _LARGE_CLUSTERS = 8, 14  # of CUfunction_attribute


class _KernelParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = [
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
        ("kernel", c_void_p),
        ("context", c_void_p),
    ]


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


@cache
def _setter() -> Any:
    """It never blocks, and keeps the GIL: waiting for that at each of a graph's nodes would hold up its replay."""
    return ctypes.PyDLL("libcuda.so.1").cuGraphKernelNodeSetParams_v2


def _call(name: str, *args: Any) -> None:
    if not hasattr(_driver(), name):
        raise DeviceError(f"the driver lacks {name}, which came with CUDA 12.4 or before")
    if code := getattr(_driver(), name)(*args):
        raise DeviceError(f"{name} failed with code {code}")


def capture_state(stream: int) -> tuple[int, list[int]]:
    """The graph that a stream is being captured into, and the nodes that its next one would follow."""
    graph, nodes, count = c_void_p(), ctypes.POINTER(c_void_p)(), c_size_t()
    edges = byref(c_void_p())  # those of a programmatic dependent launch cannot be left out
    _call(
        "cuStreamGetCaptureInfo_v3",
        c_void_p(stream),
        byref(c_int()),
        None,
        byref(graph),
        byref(nodes),
        edges,
        byref(count),
    )
    return graph.value or 0, nodes[: count.value] if count.value else []


def join_ends(stream: int) -> None:
    """Gives a capture one last node. An update cannot pair several with those of a clone made before its end."""
    graph, ends = capture_state(stream)
    if len(ends) > 1:
        before = (c_void_p * len(ends))(*ends)
        _call("cuGraphAddEmptyNode", byref(end := c_void_p()), c_void_p(graph), before, c_size_t(len(ends)))
        _call("cuStreamUpdateCaptureDependencies", c_void_p(stream), byref(end), c_size_t(1), _REPLACE)


def clone(graph: int) -> int:
    _call("cuGraphClone", byref(copy := c_void_p()), c_void_p(graph))
    return copy.value or 0


def destroy(graph: int) -> None:
    _driver().cuGraphDestroy(c_void_p(graph))


def update(executable: int, graph: int) -> None:
    """Later launches of an instantiated graph run what `graph` holds now. Those already queued do not change."""
    result = (c_int * 6)()  # CUgraphExecUpdateResultInfo
    try:
        _call("cuGraphExecUpdate_v2", c_void_p(executable), c_void_p(graph), result)
    except DeviceError as error:
        raise DeviceError(f"{error}, result {result[0]}") from None


def flags_of(executable: int) -> ctypes.c_uint64:
    _call("cuGraphExecGetFlags", c_void_p(executable), byref(flags := ctypes.c_uint64()))
    return flags


def instantiate(graph: int, flags: ctypes.c_uint64) -> int:
    _call("cuGraphInstantiateWithFlags", byref(executable := c_void_p()), c_void_p(graph), flags)
    return executable.value or 0


def destroy_executable(executable: int) -> None:
    """Its launches that are queued still run."""
    _driver().cuGraphExecDestroy(c_void_p(executable))


_functions: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()  # by adapter


def load(adapter: Any, name: str, shared: int, device: Device) -> int:
    """A build's kernel, ready to be launched with so much dynamic shared memory. The device must be current."""
    loaded = _functions.setdefault(adapter, {})
    if device not in loaded:
        _call("cuModuleLoadData", byref(module := c_void_p()), image_of(adapter))
        loaded[device] = module  # unloading would wait for all running kernels
    function, most = loaded.get((device, name), (None, -1))
    if shared > most:
        _call("cuModuleGetFunction", byref(function := c_void_p()), loaded[device], name.encode())
        _call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED, shared)
        _driver().cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1)  # refused by cards without clusters
        loaded[device, name] = function, shared
    return function.value


def _parameter_places(function: int) -> list[tuple[int, int]]:
    """The offset and size of each parameter."""
    places, offset, size = list[tuple[int, int]](), c_size_t(), c_size_t()
    _call("cuFuncGetParamInfo", c_void_p(function), c_size_t(0), byref(offset), byref(size))
    while not _driver().cuFuncGetParamInfo(c_void_p(function), c_size_t(len(places)), byref(offset), byref(size)):
        places.append((offset.value, size.value))
    return places


class KernelNode:
    """A captured launch of a twin. Every build takes a prefix of the twin's parameters, so each can take its place."""

    def __init__(self, node: int, layout: Layout, grid: tuple[int, ...]) -> None:
        self._node, self._parameters = c_void_p(node), _KernelParameters()
        _call("cuGraphKernelNodeGetParams_v2", self._node, byref(self._parameters))
        if tuple(self._parameters.grid) != grid:
            raise DeviceError("a launch's node was not found")
        places = _parameter_places(self._parameters.function)
        self._values = ctypes.create_string_buffer(sum(places[-1]))
        base = ctypes.addressof(self._values)
        for at, (offset, size) in enumerate(places):
            ctypes.memmove(base + offset, self._parameters.arguments[at], size)
        self._parameters.arguments = (c_void_p * len(places))(*(base + offset for offset, _ in places))
        self._parameters.kernel = self._parameters.context = None
        self._own_shared = (
            self._parameters.shared - (layout.launch_shared or layout.dynamic_shared) + layout.dynamic_shared
        )
        self._fields_at, self._fields = _packing(tuple(places[-len(LAUNCH_FIELDS) :]))
        self._name = layout.name

    def move_to(self, copy: int) -> None:
        """Stands for the same node in a clone of its graph from now on."""
        _call("cuGraphNodeFindInClone", byref(node := c_void_p()), self._node, c_void_p(copy))
        self._node = node

    def load(self, adapter: Any, layout: Layout | None, device: Device) -> tuple[int, int]:
        """The function and shared memory with which a twin, or with no layout the user's build, runs here."""
        shared = max(self._own_shared, layout.launch_shared if layout else 0)
        return load(adapter, self._name, shared, device), shared

    def set(self, build: tuple[int, int], fields: Sequence[int]) -> None:
        self._parameters.function, self._parameters.shared = build
        self._fields.pack_into(self._values, self._fields_at, *fields)
        if code := _setter()(self._node, byref(self._parameters)):
            raise DeviceError(f"cuGraphKernelNodeSetParams failed with code {code}")


@cache
def _packing(places: tuple[tuple[int, int], ...]) -> tuple[int, struct.Struct]:
    gaps = [0, *(offset - sum(before) for before, (offset, _) in zip(places, places[1:], strict=False))]
    codes = (f"{gap}x{'q' if size == 8 else 'I'}" for gap, (_, size) in zip(gaps, places, strict=True))
    return places[0][0], struct.Struct("<" + "".join(codes))
