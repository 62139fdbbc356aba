"""The profilers that run on the TileLang kernels. Each function is a job for `take_turns`."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any
from unittest import mock

import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.engine.callback import register_cuda_postproc

import tl_trace
from benchmarks import slowdown
from benchmarks.peers import fenced_stores
from benchmarks.peers.cases import DECODED, ITSELF, ROUNDS, UNTRACED, Case, Measurement
from benchmarks.peers.tilelang_kernels import FAST_MATH, build, define, tensors_for
from benchmarks.timing import Variant, interleaved
from tl_trace.data.record_format import layouts_in
from tl_trace.passes.source_diff import differences
from tl_trace.passes.twin_config import TwinConfig

Steps = Generator[None, None, Measurement]
WAYS = ("markers", "auto", "stats, markers")


class _Untraced:
    def __init__(self, case: Case) -> None:
        self.kernel = build(define(case))
        self.tensors = tensors_for(self.kernel)
        self.launch()
        self._expected = self.tensors[-1].clone()

    def launch(self) -> None:
        self.kernel(*self.tensors)

    def check(self, launch: Callable[[], Any]) -> None:
        self.tensors[-1].zero_()
        launch()
        if not torch.equal(self.tensors[-1], self._expected):
            raise RuntimeError("the traced kernel's output is not the untraced one's")

    def against(self, variants: dict[str, Variant]) -> dict[str, list[float]]:
        return interleaved(dict.fromkeys((UNTRACED, ITSELF), Variant(self.launch)) | variants, ROUNDS)


def ours(case: Case) -> Steps:
    untraced, result, variants = _Untraced(case), Measurement({}), {}
    for way in WAYS:
        with tl_trace.capture(memory="4GiB", samples=False, **slowdown.WAYS[way]) as trace:
            untraced.check(untraced.launch)
        kernel, launches = trace.data.kernels[0], trace.data.launches
        result.remarks += [f"{way}: {remark}" for remark in (kernel.untraced_reason, *kernel.notes) if remark]
        if len(launches) and launches["traced_blocks"][0] == launches["blocks"][0] and not launches["dropped"][0]:
            variants[way] = slowdown.traced(untraced.launch, **slowdown.WAYS[way])
            result.records[way] = slowdown.edges_in(trace)
        else:
            result.remarks.append(f"{way}: not timed, as it did not record all of every block")
    torch.cuda.synchronize()
    yield
    result.times = untraced.against(variants)
    if case == DECODED:
        with tl_trace.capture(memory="4GiB", samples=False, detail="markers") as trace:
            untraced.launch()
            torch.cuda.synchronize()
            start = time.perf_counter()
        seconds = time.perf_counter() - start
        result.records_a_second = slowdown.edges_in(trace) / seconds
    return result


def tileops(case: Case) -> Steps:
    from tileops.trace import trace

    untraced = _Untraced(case)
    kernel = build(with_tileops_ranges(case))
    slots = torch.zeros(*map(int, kernel.params[-1].shape), dtype=torch.int64, device="cuda")
    variant = Variant(lambda: kernel(*untraced.tensors, slots))
    untraced.check(variant.launch)
    counts = slots[..., 0].cpu()
    if not counts.min() or counts.max() >= _tileops_capacity(case):
        raise RuntimeError(f"its writers kept from {counts.min()} to {counts.max()} records")
    yield
    result = Measurement(untraced.against({"writer set": variant}), {"writer set": int(counts.sum())})
    yield
    if case == DECODED:
        start = time.perf_counter()
        spans = trace.decode(kernel, slots)
        result.records_a_second = 2 * len(spans) / (time.perf_counter() - start)
    return result


def with_tileops_ranges(case: Case) -> Any:
    """Its default writer is thread 0, which never reaches the markers of a kernel that TileLang specialises."""
    from tileops.trace import trace

    @contextlib.contextmanager
    def marked(name: str, payload: Any = None) -> Iterator[None]:
        lead = 128 if case.kernel in ("gemm", "attention") or (case.kernel, name) == ("roles", "load") else 0
        with trace.group(f"thread {lead}", lead), trace.range(name, payload=payload):
            yield

    with mock.patch.object(T, "trace", marked):
        return trace.lower(define(case), _tileops_capacity(case))


def _tileops_capacity(case: Case) -> int:
    return 2 * case.ranges + 2


def flashinfer(case: Case) -> Steps:
    untraced = _Untraced(case)
    kernel, buffer = with_fenced_stores(case, untraced.kernel, "cuda")
    variant = Variant(lambda: kernel(*untraced.tensors))
    untraced.check(variant.launch)
    if not buffer[0].all() or buffer[-1].any():
        raise RuntimeError("a writer recorded nothing, or filled the buffer")
    records = int(buffer.count_nonzero())
    yield
    return Measurement(untraced.against({"at our markers": variant}), {"at our markers": records})


def with_fenced_stores(case: Case, stock: Any, device: str) -> tuple[Any, torch.Tensor]:
    func = define(case)
    with tvm.transform.PassContext(opt_level=3, config=FAST_MATH), stock.target:
        traced = str(
            tilelang.lower(TwinConfig("markers", watch=True).applied_to(func), target=stock.target).kernel_source
        )
    if changed := differences(stock.get_kernel_source(), traced):
        raise RuntimeError(f"the twin's code differs: {changed[0]}")
    [layout] = layouts_in(traced)
    writers = _blocks(func) * len(layout.writers)
    buffer = torch.zeros(2 * case.ranges + 1, writers, dtype=torch.int64, device=device)
    source = fenced_stores.rewrite(traced, layout, buffer.data_ptr())
    register_cuda_postproc(lambda code, target: source)
    # TileLang's cache key holds a function's attributes, but knows nothing of a postproc.
    return build(func.with_attr("fenced_stores", hashlib.sha256(source.encode()).hexdigest())), buffer


def _blocks(func: Any) -> int:
    nodes: list[Any] = []
    tvm.tirx.stmt_functor.post_order_visit(func.body, nodes.append)
    loops = [node for node in nodes if isinstance(node, tvm.tirx.For) and node.thread_binding is not None]
    return math.prod(int(loop.extent) for loop in loops if loop.thread_binding.thread_tag.startswith("blockIdx"))
