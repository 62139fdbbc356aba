"""Lowers each harvested kernel stock and traced, without a GPU, and compares the two."""

import multiprocessing
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tilelang
from tilelang import tvm
from tilelang.transform.pass_config import normalize_pass_configs

import tl_trace
from benchmarks.real_kernels import harvesting
from benchmarks.real_kernels.interception import Request
from benchmarks.turns import one_line
from tl_trace.data.notes.twins import EarlyRelease, MissingBarrier
from tl_trace.data.record_format import layouts_in
from tl_trace.passes.source_diff import differences

_RACES = EarlyRelease, MissingBarrier
GOOD, SKIPPED = "equal", "stock fails"


def sweep(kernels: list[Path], archs: list[str], detail: str | None, jobs: int) -> bool:
    """Prints each fault and the totals; true if there is no fault. Without a `detail`, only lowers stock."""
    tasks = [(path, arch, detail) for path in kernels for arch in archs]
    counts: dict[str, Counter[str]] = {arch: Counter() for arch in archs}
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        for (path, arch, _), (verdict, lines) in zip(tasks, pool.map(_check, tasks), strict=True):
            counts[arch][verdict] += 1
            if lines:
                print(f"{path.stem} {arch}: {verdict}", *(line[:200] for line in lines[:8]), sep="\n    ", flush=True)
    for arch, count in counts.items():
        print(f"{arch}: {', '.join(f'{number} {verdict}' for verdict, number in count.most_common())}")
    return detail is None or all(count.keys() <= {GOOD, SKIPPED} for count in counts.values())


def lower(func: Any, request: Request, arch: str) -> str:
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    with tvm.transform.PassContext(opt_level=3, config=normalize_pass_configs(request.pass_configs)), target:
        return str(tilelang.lower(func, target=target).kernel_source)


def _check(task: tuple[Path, str, str | None]) -> tuple[str, list[str]]:
    path, arch, detail = task
    sources = path.parent.parent / f"sources-{tilelang.__version__}"
    sources.mkdir(exist_ok=True)
    stock = _stock_source(path, arch, sources)
    if stock is None:
        return SKIPPED, []
    if detail is None:
        return "lowered", []

    request = harvesting.load(path)
    try:
        traced = lower(tl_trace.instrument(request.func, detail=detail), request, arch)
        (sources / f"{path.stem}.{arch}.traced.cu").write_text(traced)
        changed, layouts = differences(stock, traced), layouts_in(traced)
    except Exception as error:
        return "traced fails", [one_line(error)]
    if changed:
        return "code differs", changed
    if lost := [str(note) for layout in layouts for note in layout.lost if not isinstance(note, _RACES)]:
        return "ranges lost", lost
    kernels = re.findall(r'^extern "C" __global__.*\{$', stock, re.MULTILINE)
    if len(layouts) != len(kernels) or not all(layout.sites for layout in layouts):
        return "no ranges", [f"sites in each kernel: {[len(layout.sites) for layout in layouts]}"]
    return GOOD, []


def _stock_source(path: Path, arch: str, sources: Path) -> str | None:
    source, error_file = (sources / f"{path.stem}.{arch}.{suffix}" for suffix in ("cu", "error"))
    if not source.exists() and not error_file.exists():
        request = harvesting.load(path)
        try:
            source.write_text(lower(request.func, request, arch))
        except Exception as error:
            error_file.write_text(one_line(error))
    return source.read_text() if source.exists() else None
