"""`capture`, `profile` and `instrument`."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from tl_trace import devices
from tl_trace.api.trace import Trace
from tl_trace.data.options import Options
from tl_trace.data.quantities import whole_number
from tl_trace.decoding.host_alignment import with_host
from tl_trace.errors import OptionError, TraceError
from tl_trace.passes.twin_config import TwinConfig
from tl_trace.patches.launches import intercepting
from tl_trace.recording import graph_capture
from tl_trace.recording.host_timeline import HostTimeline
from tl_trace.recording.readback import collect, finish
from tl_trace.recording.session import Session
from tl_trace.recording.timed_session import TimedSession


def capture(**options: Any) -> AbstractContextManager[Trace]:
    """Traces the TileLang kernels that any thread launches in a `with` block. The trace is ready after the block.

    The options are `detail`, `mode`, `buffer`, `kernels`, `launches`, `blocks`, `memory`, `host` and `samples`.
    """
    return recording(Session(_parse(options)))


def profile(
    function: Callable[[], Any] | Mapping[str, Callable[[], Any]],
    *,
    repeats: int | None = None,
    warmup: int | None = None,
    flush_l2: bool = True,
    **options: Any,
) -> Trace:
    """Calls `function` many times, traced and untraced in turn. Several, by name, are candidates and take turns too.

    By default it warms up and then measures each for about half a second. It takes the options of `capture`.
    """
    functions = dict(function) if isinstance(function, Mapping) else {"": function}
    if not functions or not all(map(callable, functions.values())):
        raise OptionError("profile takes a function to call, such as `lambda: kernel(a, b)`, not that call's result")
    if isinstance(function, Mapping) and not all(isinstance(name, str) and name for name in functions):
        raise OptionError('profile takes candidates by name, such as {"3 stages": f, "6 stages": g}')
    for name, count, least in (("repeats", repeats, 1), ("warmup", warmup, 0)):
        if count is not None:
            whole_number(name, count, least)
    session = TimedSession(_parse(options), flush_l2)
    with recording(session) as trace:
        session.run(functions, warmup, repeats)
    trace._data = session.with_timings(trace.data)
    return trace


def instrument(func: Any, detail: str = "auto") -> Any:
    """A copy of a `T.prim_func` that lowers traced, for reading its code. It records only in a capture."""
    if not hasattr(func, "buffer_map"):
        raise OptionError(
            f"instrument takes a T.prim_func, not {type(func).__name__}; a compiled kernel has it as .prim_func"
        )
    return TwinConfig(Options.parse(detail=detail).detail).applied_to(func)


@contextmanager
def recording(session: Session, whole_program: bool = False) -> Iterator[Trace]:
    """Whatever ends the block, the trace holds what was recorded until then."""
    if torch.cuda.is_initialized() and devices.is_capturing():
        raise TraceError("a CUDA graph is being captured; put capture() around that and the graph's replays")
    trace, host = Trace(), HostTimeline(session)
    process, fault = os.getpid(), None
    try:
        with intercepting(session, whole_program):
            try:
                with host.recording() if session.options.host else nullcontext():  # it ends before our own copies
                    yield trace
            finally:
                fault = finish(session) if os.getpid() == process else None
                if fault == "" and not whole_program:
                    graph_capture.renew_all()
    finally:
        if fault is not None:  # launches go past the session by now, however long this takes
            trace._data = with_host(collect(session, fault), host.events, host.last_launch)
            if session.outer is not None and not session.outer.serves_windows:
                session.outer.inner = trace


def _parse(options: dict[str, Any]) -> Options:
    if "hang_after" in options:
        raise OptionError("hang_after ends the process, so it is a flag of the command: tl-trace run --hang-after 10s")
    return Options.parse(**options)
