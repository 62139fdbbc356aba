"""One kernel on the GPU, with default options: its twins' build time, its results, its slowdown and its times."""

import contextlib
import fcntl
import functools
import io
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tilelang
import torch
import torch._inductor  # or the profiler would import it while this process holds the card
from tilelang.cache.kernel_cache import KernelCache
from torch.utils._pytree import tree_leaves

import tl_trace
from benchmarks.real_kernels import libraries
from benchmarks.real_kernels.cases import CASES, REPEATS, Case
from benchmarks.real_kernels.interception import Example, Request, zeros_for
from benchmarks.turns import card
from tl_trace.data.launch_times import times_of
from tl_trace.data.model import TraceData
from tl_trace.data.typed_json import to_json
from tl_trace.passes import sass

LAUNCHES, FEW_LAUNCHES, _COMPARED_LAUNCHES = 100, 5, 30
_PAUSE = "spin_kernel"  # torch's, between two calls; it keeps the card under its power limit

Call = Callable[[], Any]


def measure(examples: Path, out: Path, name: str, sampled: int | None) -> None:
    """With no count of repeats that take samples, it times only the builds."""
    torch.manual_seed(0)
    call, outputs = _example(examples, CASES[name]) if name in CASES else [getattr(libraries, name)()] * 2
    with _compiling() as stock_seconds:
        call()
    with tl_trace.capture(samples=False):
        start = time.perf_counter()
        call()
        twins_seconds = time.perf_counter() - start
    result = {"stock_seconds": sum(stock_seconds), "twins_seconds": twins_seconds}
    if sampled is None:
        (out / f"{name}.json").write_text(json.dumps(result))
        return
    result["outputs"] = _compare(outputs)
    figures, trace = _timed(call, sampled)
    (out / f"{name}.json").write_text(json.dumps(result | figures, default=to_json))
    trace.save(out / f"{name}.tltrace")


def _example(examples: Path, case: Case) -> tuple[Call, Call]:
    """A call to time, and one that gives the outputs and the inputs as the kernel left them."""
    request = Example(examples, case.script).first_request(case.call)
    inputs, kernel = inputs_for(request, case, "cuda"), functools.cache(lambda: compile_stock(request))

    def outputs() -> Any:
        arguments = [tensor.clone() for tensor in inputs]
        return arguments, kernel()(*arguments)

    return lambda: kernel()(*inputs), outputs


def compile_stock(request: Request) -> Any:
    return tilelang.compile(
        request.func,
        out_idx=None if "tilelang_out_idx" in request.func.attrs else request.out_idx or None,
        pass_configs=request.pass_configs,
        compile_flags=request.compile_flags or None,
    )


def inputs_for(request: Request, case: Case, device: str) -> list[torch.Tensor]:
    torch.manual_seed(0)
    inputs = []
    for index, parameter in enumerate(request.func.params):
        if index in request.out_idx:
            continue
        buffer = request.func.buffer_map[parameter]
        tensor = zeros_for(buffer, case.sizes, device)
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, device=device, dtype=torch.float16))
        elif tensor.element_size() == 1:
            tensor.random_()
        else:
            raise ValueError(f"{buffer.name} may hold indices, which random values would send out of bounds")
        inputs.append(tensor)
    return inputs


@contextlib.contextmanager
def _compiling() -> Iterator[list[float]]:
    """The seconds that TileLang takes in this block to build kernels, and to link them at their first call."""
    seconds = []

    def timed(owner: Any, name: str) -> Any:
        step = getattr(owner, name)

        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = step(*args, **kwargs)
            seconds.append(time.perf_counter() - start)
            return result

        return mock.patch.object(owner, name, call)

    with timed(KernelCache, "cached"), timed(tilelang.tvm.runtime.Executable, "jit"):
        yield seconds


@contextlib.contextmanager
def _card(how: int) -> Iterator[None]:
    with card(how):
        yield
        torch.cuda.synchronize()


def _compare(outputs: Call) -> str:
    """Whether any twin changed a bit of any tensor on which untraced runs agree."""

    def run() -> list[torch.Tensor]:
        return [each.contiguous().view(torch.uint8) for each in tree_leaves(outputs()) if torch.is_tensor(each)]

    def changes() -> np.ndarray:
        return ~np.array([list(map(torch.equal, first, run())) for _ in range(_COMPARED_LAUNCHES)])

    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills what a kernel leaves unwritten
    with _card(fcntl.LOCK_SH):
        first = run()
        untraced = changes()
    with tl_trace.capture(samples=False, memory="32MiB"), _card(fcntl.LOCK_SH):
        traced = changes()
    torch.use_deterministic_algorithms(False)
    steady = ~untraced.any(axis=0)
    if (launches := np.flatnonzero(traced[:, steady].any(axis=1))).size:
        return f"DIFFER in launches {launches.tolist()}"
    if steady.all():
        return "identical"
    return f"identical; {(~steady).sum()} vary in {untraced.any(axis=1).sum()} untraced launches"


def _timed(call: Call, sampled: int) -> tuple[dict[str, Any], Any]:
    """Untraced and traced runs in turn, all under CUPTI. Each call's time is its median over the repeats."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record(), call(), end.record(), end.synchronize()
    pause = int(min(max(start.elapsed_time(end), 0.1), 1) * 1e6)  # cycles

    def run(count: int) -> None:
        for _ in range(count):
            torch.cuda._sleep(pause)
            call()
        torch.cuda._sleep(pause)
        torch.cuda.synchronize()

    def traced_run(untraced: int, traced: int, samples: bool) -> Any:
        """A capture that takes hardware samples needs the card to its end; another may decode without it."""
        sass._disassembly.cache_clear()  # as in a run whose twins come from the cache
        with contextlib.ExitStack() as unlocked, _card(fcntl.LOCK_EX), contextlib.ExitStack() as locked:
            run(untraced)
            began = time.perf_counter()
            trace = (locked if samples else unlocked).enter_context(tl_trace.capture(samples=samples))
            run(traced)
        seconds.append(time.perf_counter() - began)
        return trace

    seconds: list[float] = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        traces = [traced_run(LAUNCHES // 2, LAUNCHES, REPEATS - repeat <= sampled) for repeat in range(REPEATS)]
        few = traced_run(2 * FEW_LAUNCHES, FEW_LAUNCHES, sampled == REPEATS)
    calls = _calls(profiler)
    untraced, traced = [], []
    for _ in range(REPEATS):  # what follows a run's last pause is no call
        untraced += calls[: LAUNCHES // 2]
        traced.append([each.total() for each in calls[LAUNCHES // 2 + 1 :][:LAUNCHES]])
        calls = calls[LAUNCHES // 2 + LAUNCHES + 2 :]
    data = traces[-1].data
    names = {kernel.name for kernel in data.kernels}
    sampling = {}
    if len(data.samples) and sampled < REPEATS:
        added = (seconds[REPEATS - 1] - min(seconds[: REPEATS - sampled])) / len(data.kernels)
        sampling = {
            "slowdown": np.median(traced[-1]) / np.median(traced[: REPEATS - sampled]) - 1,
            "added_seconds": added,
        }
    return {
        "sampling": sampling,
        "card": data.run.card,
        "untraced_ns": np.median([each.total() for each in untraced]),
        "traced_ns": np.median(traced, axis=0).tolist(),
        "few_traced_ns": [each.total() for each in calls[2 * FEW_LAUNCHES + 1 :][:FEW_LAUNCHES]],
        "cupti_ns": {name: np.median([each[name] for each in untraced]) for name in names},
        "reported_ns": {name: _reported(data, name, LAUNCHES) for name in names},
        "reported_from_few_ns": {name: _reported(few.data, name, FEW_LAUNCHES) for name in names},
        "kernels": _kernels(traces[-1]),
        "costs": [[[twin.cost for twin in kernel.twins] for kernel in each.data.kernels] for each in traces],
    }, traces[-1]


def _calls(profiler: Any) -> list[Counter[str]]:
    """After each pause, the nanoseconds of all kernels, copies and memsets on the program's stream, by name."""
    events = [each for each in profiler.profiler.kineto_results.events() if each.device_type().name == "CUDA"]
    stream = next(each.device_resource_id() for each in events if _PAUSE in each.name())
    calls: list[Counter[str]] = []
    for event in sorted(events, key=lambda each: each.start_ns()):
        if _PAUSE in event.name():
            calls.append(Counter())
        elif calls and event.device_resource_id() == stream:
            calls[-1][event.name()] += event.duration_ns()
    return calls


def _reported(data: TraceData, name: str, calls: int) -> float:
    """The time that the trace gives the kernels of this name in one call."""
    own = [(index, kernel) for index, kernel in enumerate(data.kernels) if kernel.name == name]
    return sum((times_of(data, index).median_ns or 0) * kernel.launch_count / calls for index, kernel in own)


def _kernels(trace: Any) -> list[dict[str, Any]]:
    trace.report(text := io.StringIO(), format="json")
    reports = {each["label"]: each for each in json.loads(text.getvalue())["traces"][0]["kernels"]}
    kernels = []
    for kernel in trace.data.kernels:
        analysis = reports.get(kernel.label, {}).get("analysis") or {}
        uncovered = {role["name"]: role["uncovered_share"] for role in analysis.get("roles", ())}
        limiting = (analysis.get("verdict") or {}).get("role")
        own = to_json(kernel) | {"source": (), "notes": list(map(str, kernel.notes))}
        kernels.append(own | {"uncovered": uncovered, "limiting_role": limiting})
    return kernels
