"""While a capture is open, sends each launch of a TileLang kernel to its session. Afterwards all is as it was.

Libraries hold kernels, adapters or bare executables, so a launch is caught at the last step that they all share.
"""

import functools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import tvm
from tilelang.autotuner.tuner import AutoTuner
from tilelang.jit.adapter import CythonKernelAdapter
from tilelang.jit.kernel import JITKernel
from torch._C._dynamo import eval_frame

from tl_trace.data.notes.recording import LaunchUnrecorded
from tl_trace.devices import DeviceError
from tl_trace.errors import TraceError
from tl_trace.patches.attributes import patched
from tl_trace.recording import graph_capture, graph_replays
from tl_trace.recording.acquire import this_thread
from tl_trace.recording.followed_graph import slowed
from tl_trace.recording.session import Session
from tl_trace.twins import compiled_kernels
from tl_trace.twins.compiled_kernels import CompiledFunction

_lock = threading.RLock()
_open: list[tuple[Session, int | None]] = []  # with the thread that owns each, innermost last
_parents: list[Session] = []  # the captures that were open when this process was forked
_installed = ExitStack()  # the patches, which are in place while any session is open
# A kernel, executable or adapter that has been launched holds what takes its next launch, under this name.
_ENTRY = "_tl_trace_entry"
_ROUTE = "_tl_trace_route"  # it alone holds its route, so that a kernel which the program drops is freed
_routes: "weakref.WeakSet[_Route]" = weakref.WeakSet()
_standing_by = False  # a paused session takes the launches


@dataclass(eq=False)
class _Route:
    owner: Any
    entry: Any  # that leads to the session


@contextmanager
def intercepting(session: Session, whole_program: bool = False) -> Iterator[None]:
    """Of the open sessions, the one opened last takes the launches. They may close in any order."""
    entry = session, None if whole_program else threading.get_ident()
    with _lock:
        if _open and _open[-1][1] not in (None, threading.get_ident()):
            raise TraceError("another thread has a capture open, which sees all threads' launches; use that one")
        session.open_inside(_open[-1][0] if _open else None)
        if not _open:
            _installed.close()  # a forked process may have kept them
            _install()
        _open.append(entry)
        _forget_routes()
    try:
        yield
    finally:
        with _lock:
            if entry in _open:
                _open.remove(entry)
            _forget_routes()
            if not _open:
                _installed.close()
                for graph in list(graph_capture.followed):
                    with suppress(DeviceError):  # after a fault
                        graph_capture.forget(graph)


def _forget_routes() -> None:
    global _standing_by
    _standing_by = bool(_open) and _open[-1][0].serves_windows
    for route in list(_routes):
        with suppress(AttributeError):  # two threads routed it
            delattr(route.owner, _ENTRY)
            delattr(route.owner, _ROUTE)
    _routes.clear()


def _leave_in_child() -> None:
    """A forked process has neither the sessions' threads nor their device."""
    global _lock
    _lock = threading.RLock()
    _parents.extend(session for session, thread in _open if thread is not None)
    _open.clear()
    _forget_routes()
    if not _parents:
        _installed.close()
    graph_capture.leave_in_child()


os.register_at_fork(after_in_child=_leave_in_child)


def _install() -> None:
    for owner, make in (
        (tvm.runtime.Executable, _executable_call),
        (tvm.runtime.Module, _executable_call),  # what the disk cache gives
        (JITKernel, _kernel_call),
    ):
        _installed.enter_context(patched(owner, _ENTRY, _opaque(make(owner.__call__))))
        _installed.enter_context(patched(owner, "__call__", _OwnEntry(operator.attrgetter(_ENTRY))))
    graph = torch.cuda.CUDAGraph
    for owner, name, make in (
        (AutoTuner, "_benchmark_target", _unseen),
        (graph, "capture_begin", _capture_begin),
        (graph, "capture_end", _capture_end),
        (graph, "reset", functools.partial(_after, graph_capture.forget)),
        (graph, "replay", _replay),
        (graph, "instantiate", functools.partial(_after, graph_capture.instantiating)),
        (graph, "raw_cuda_graph", functools.partial(_after, graph_capture.hand_over)),
        (graph, "raw_cuda_graph_exec", functools.partial(_after, graph_capture.hand_over)),
    ):
        if hasattr(owner, name):
            _installed.enter_context(patched(owner, name, _opaque(make(getattr(owner, name)))))
    wrapper = property(_Wrapper, lambda adapter, value: vars(adapter).update(cython_wrapper=value))
    _installed.enter_context(patched(CythonKernelAdapter, "cython_wrapper", wrapper))


def _opaque(function: Any) -> Any:
    """Keeps torch.compile out of a function and all that it calls. Its own `disable` would add a microsecond a call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable, function._torchdynamo_disable_msg = True, "a TileLang kernel is launched here"
    return function


class _OwnEntry(property):
    """As a class's `__call__`, it goes to an instance's entry with no Python on the way."""

    def __call__(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        return owner(*args, **kwargs)


def _executable_call(original: Any) -> Any:
    def call(executable: Any, *args: Any, **kwargs: Any) -> Any:
        if this_thread.tuning:
            return original(executable, *args, **kwargs)
        if (compiled := compiled_kernels.of_executable(executable)) is None:
            return _route(executable, None, original.__get__(executable))(*args, **kwargs)
        module = executable.jit() if isinstance(executable, tvm.runtime.Executable) else executable
        return _route(executable, compiled, module.main)(*args, **kwargs)

    return call


def _route(owner: Any, compiled: CompiledFunction | None, untraced: Any) -> Any:
    """Gives a kernel, an executable or an adapter its entry."""
    with _lock:
        launch: Any = _launcher(compiled) if compiled is not None else None

        def to_session(*args: Any, **kwargs: Any) -> Any:
            return untraced(*args, **kwargs) if this_thread.tuning else launch(untraced, args, kwargs)

        def until_ready(*args: Any, **kwargs: Any) -> Any:
            """Once a paused session has a function's twins, its launches run nothing of ours."""
            with _lock:
                if getattr(owner, _ENTRY, None) is entry and launch.__self__.is_ready and not graph_capture.open:
                    setattr(owner, _ENTRY, untraced)
            return to_session(*args, **kwargs)

        entry = _opaque(until_ready if _standing_by else to_session) if launch else untraced
        setattr(owner, _ENTRY, entry)
        setattr(owner, _ROUTE, route := _Route(owner, entry))
        _routes.add(route)
        return entry


def _launcher(compiled: CompiledFunction) -> Any:
    if not _open:
        return _count_for_parents if _parents else None
    session = _open[-1][0]
    try:
        first, session.on_first_launch = session.on_first_launch, None
        if first is not None:
            first()  # which may open a window
        return _open[-1][0].launcher(compiled)
    except Exception as error:  # the user's kernel can still run
        session.notes[LaunchUnrecorded(str(error))] = None
        return None


def _count_for_parents(untraced: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for session in _parents:
        session.forked_launches[0] += 1
    return untraced(*args, **kwargs)


class _Wrapper:
    """Stands in for a cython adapter's wrapper, whose own class cannot be changed."""

    def __init__(self, adapter: Any) -> None:
        self._adapter, self._wrapper = adapter, vars(adapter)["cython_wrapper"]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapper, name)

    @_opaque
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _entry_of(self._adapter, self._wrapper.forward)(*args, **kwargs)


def _kernel_call(original: Any) -> Any:
    """Other back ends have no twins, but their kernels are still counted, with the reason."""

    def call(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        if kernel.execution_backend not in ("tvm_ffi", "cython"):
            return _entry_of(kernel.adapter, original.__get__(kernel))(*args, **kwargs)
        if _standing_by and kernel.execution_backend == "tvm_ffi" and not this_thread.tuning:
            _route(kernel, None, kernel.torch_function)
        return kernel.torch_function(*args, **kwargs)

    return call


def _entry_of(adapter: Any, untraced: Any) -> Any:
    if (entry := getattr(adapter, _ENTRY, None)) is not None:
        return entry
    return untraced if this_thread.tuning else _route(adapter, compiled_kernels.of_adapter(adapter), untraced)


def _unseen(original: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        before, this_thread.tuning = this_thread.tuning, True
        for session, _ in _open[-1:]:
            session.tuned = True
        try:
            return original(*args, **kwargs)
        finally:
            this_thread.tuning = before

    return call


def _capture_begin(original: Any) -> Any:
    def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with graph_capture.gate:
            result = original(graph, *args, **kwargs)
            graph_capture.began(graph)
        with _lock:
            for route in list(_routes):
                setattr(route.owner, _ENTRY, route.entry)
        return result

    return call


def _capture_end(original: Any) -> Any:
    def call(graph: Any) -> None:
        try:
            graph_capture.ending(graph)
            original(graph)
        finally:
            graph_capture.ended(graph)

    return call


def _after(first: Callable[[Any], None], original: Any) -> Any:
    def call(graph: Any, *args: Any, **kwargs: Any) -> Any:
        with suppress(DeviceError):  # the program's own call will tell of a fault
            first(graph)
        return original(graph, *args, **kwargs)

    return call


def _replay(original: Any) -> Any:
    def call(graph: Any) -> Any:
        if _standing_by and not slowed:
            return original(graph)
        last = _open[-1:]
        return graph_replays.replay(last[0][0] if last and not this_thread.tuning else None, graph, original)

    return call
