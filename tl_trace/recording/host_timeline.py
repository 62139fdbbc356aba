"""The `host` option: every kernel, copy and memset that the GPU ran, as CUPTI saw it through torch's profiler."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tl_trace.errors import OptionError
from tl_trace.model import HOST, Columns, TraceData


def start() -> Any:
    if not torch.cuda.is_available():
        raise OptionError("host=True records a GPU's timeline, and there is no GPU here; leave it out")
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        profiler.start()
    return profiler


def stop(profiler: Any) -> list[Any]:
    try:
        profiler.stop()
    except RuntimeError:  # the device has faulted, which the trace will say
        return []
    events = [e for e in profiler.profiler.kineto_results.events() if e.device_type() == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.start_ns())


def added_to(data: TraceData, events: list[Any]) -> TraceData:
    """Lays the profiler's events on the trace's axis, by the launches that both saw."""
    if not events:
        return data
    names = np.array([event.name() for event in events], object)
    start, duration = np.array([(event.start_ns(), event.duration_ns()) for event in events], np.int64).T
    start -= start[0]
    start -= _offset(data, names, start + duration // 2)
    kinds = [next((kind for kind in ("memcpy", "memset") if name.lower().startswith(kind)), "kernel") for name in names]
    streams = [event.device_resource_id() for event in events]
    return replace(
        data, host=Columns(HOST, name=names, kind=kinds, stream=streams, start_ns=start, duration_ns=duration)
    )


def _offset(data: TraceData, names: Any, middles: Any) -> int:
    """The shift that brings the traced launches closest to kernels of their names; the earliest, among equals."""
    launches = data.launches
    if not len(launches):
        return 0
    own = launches["start_ns"] + launches["duration_ns"] // 2
    by_name = {name: np.sort(middles[names == name]) for name in {kernel.name for kernel in data.kernels}}
    name_of = np.array([kernel.name for kernel in data.kernels], object)[launches["kernel"]]
    candidates = by_name[name_of[0]] - own[0]
    sharing = [kernel for kernel in data.kernels if kernel.name == name_of[0]]
    if len(sharing) == 1 and len(candidates) == sharing[0].launch_count:  # the nth of that name is its nth launch
        return int(candidates[launches["index"][0]])
    distance = np.zeros(len(candidates))
    for name, middle in list(zip(name_of, own, strict=True))[:: max(len(own) // 64, 1)]:
        if len(seen := by_name[name]):
            at = np.searchsorted(seen, candidates + middle)
            distance += np.minimum(
                *(abs(seen[(at - back).clip(0, len(seen) - 1)] - candidates - middle) for back in (0, 1))
            )
    return int(candidates[np.argmin(distance)]) if len(candidates) else 0
