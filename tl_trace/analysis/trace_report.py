"""All that a report says, as plain data. Its JSON form is these dataclasses, field for field."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from tl_trace.analysis.blocks import Blocks
from tl_trace.analysis.candidate_times import candidates_of, time_of
from tl_trace.analysis.hangs import HungBlocks, stuck_of
from tl_trace.analysis.host_summary import HostSplit, split_of
from tl_trace.analysis.kernel_analysis import Analysis, Request, analysis_of, launches_with
from tl_trace.analysis.peaks import Unit
from tl_trace.analysis.range_times import median
from tl_trace.analysis.sample_shares import SampledKernel, shares_of
from tl_trace.analysis.twin_costs import TwinUse, costly_markers, uses_of
from tl_trace.analysis.whole_launches import WholeLaunches, rows_between
from tl_trace.data.formatting import percent, quoted
from tl_trace.data.launch_times import COSTLY, LaunchTimes, times_of
from tl_trace.data.machine_code import Resources
from tl_trace.data.model import Array, Detail, Run, TraceData
from tl_trace.data.notes.note import Note
from tl_trace.data.options import Options
from tl_trace.errors import OptionError


@dataclass(frozen=True)
class NoteRecord:
    kind: str
    text: str
    figures: dict[str, Any]


class TracingDistorts(Note):
    share: float
    wording = "{share:.0%} of the traced time is tracing's own, and may lie in any range."


class MarkersCost(Note):
    cost: float
    dearest: str

    def __str__(self) -> str:
        most = f"{quoted(self.dearest)} reads the clock most often"
        return f"Your markers add {percent(self.cost, 1)} to its time; {most}, so move it out of its loop first."


@dataclass(frozen=True)
class KernelReport:
    index: int  # into the trace's kernels
    label: str
    function: str
    signature: str
    file: str
    line: int
    threads: int
    detail: Detail
    launch_count: int
    traced_launches: int
    median_ns: float | None
    total_ns: float | None
    total_interval_ns: tuple[float, float] | None  # 95%, where some launches were not timed
    estimated: bool  # whether some launches were not timed, or only by some of their blocks
    upper_bound: bool  # too few launches were undisturbed, so the times hold what tracing costs
    total_upper_bound: bool  # the total holds a cost of tracing that could not be taken off
    share: float | None  # of the time of all TileLang kernels that were timed
    gpu_share: float | None  # with the host's timeline: of the time of all kernels, torch's too
    dropped: int
    slowdown: float | None
    untraced_median_ns: float | None
    traced: Resources | None
    untraced: Resources | None
    untraced_reason: str
    twins: tuple[TwinUse, ...]
    notes: tuple[str, ...]
    note_records: tuple[NoteRecord, ...]
    candidate: str
    analysis: Analysis | None = None  # for the top kernels only
    samples: SampledKernel | None = None  # likewise; a kernel that ran untraced may have these alone


@dataclass(frozen=True)
class CandidateRow:
    """One of the functions that `profile` timed in turn. Its limit and peak are its longest kernel's."""

    name: str
    ns: float | None  # of its TileLang kernels in one call
    margin_ns: float | None  # at 99% confidence
    kernel: str
    limit: str | None
    unit: Unit | None
    peak_share: float | None


@dataclass(frozen=True)
class TraceReport:
    path: str
    run: Run
    total_ns: float
    dropped: int
    kernels: tuple[KernelReport, ...]  # by time
    stuck: tuple[HungBlocks, ...]
    host: HostSplit | None
    candidates: tuple[CandidateRow, ...]  # the fastest first
    note_records: tuple[NoteRecord, ...]


def report_of(data: TraceData, request: Request, path: str = "") -> TraceReport:
    launches, used = _chosen_launches(data, request.launch)
    launches = launches[np.argsort(data.launches["kernel"][launches], kind="stable")]
    bounds = np.searchsorted(data.launches["kernel"][launches], np.arange(len(data.kernels) + 1))
    own = [launches[first:last] for first, last in pairwise(bounds)]
    reports = [_overview(used, index, rows, request.launch is not None) for index, rows in enumerate(own)]
    total, host = sum(report.total_ns or 0 for report in reports), split_of(data.host)
    order = sorted(_chosen_kernels(data, request, own), key=lambda index: -(reports[index].total_ns or 0))
    on_gpu = host.all_kernels_ns if host and not data.run.profiled else 0  # `profile` adds untraced calls and pauses
    samples = cache(lambda index: shares_of(data, index))
    analysis = cache(lambda index: analysis_of(used, index, samples(index), request) if used.twins(index) else None)
    shown = _with_closeups(used, [index for index in order if used.twins(index)], request)
    candidates = (
        _candidates(data, reports, order, analysis) if request.block is request.range is request.launch is None else ()
    )
    rank = {candidate.name: at for at, candidate in enumerate(candidates)}
    shown.sort(key=lambda index: rank.get(data.kernels[index].candidate, 0))
    if request.block is None and request.range is None:
        shown += [index for index in order if not used.twins(index) and data.kernels[index].sampled and samples(index)]

    def completed(report: KernelReport) -> KernelReport:
        ns, top = report.total_ns, report.index in shown[: request.top]
        return replace(
            report,
            share=ns / total if total and ns is not None else None,
            gpu_share=min(1.0, ns / on_gpu) if ns and on_gpu else None,
            analysis=analysis(report.index) if top else None,
            samples=samples(report.index) if top else None,
        )

    kernels, dropped = tuple(completed(reports[index]) for index in order), sum(report.dropped for report in reports)
    return TraceReport(
        path, data.run, total, dropped, kernels, stuck_of(data), host, candidates, _records(data.run.notes)
    )


def _candidates(
    data: TraceData, reports: list[KernelReport], order: list[int], analysis: Callable[[int], Analysis | None]
) -> tuple[CandidateRow, ...]:
    found = []
    for name, kernels in candidates_of(data).items():
        if (main := next((index for index in order if index in kernels), None)) is not None:
            time, verdict = time_of(data, name), getattr(analysis(main), "verdict", None)
            ns, margin = (time.ns, time.margin_ns) if time else (None, None)
            judged = (verdict.limit, verdict.unit, verdict.peak_share) if verdict else (None, None, None)
            found.append(CandidateRow(name, ns, margin, reports[main].label, *judged))
    return tuple(sorted(found, key=lambda candidate: (candidate.ns is None, candidate.ns)))


def _chosen_launches(data: TraceData, number: int | None) -> tuple[Array, WholeLaunches]:
    numbers = data.launches["launch"]
    if number is None:
        return np.arange(len(numbers)), WholeLaunches(data)
    if number not in numbers.tolist():
        raise OptionError(f"launch {number} is not in this trace; it has {_some(numbers.tolist())}")
    row = int(np.argmax(numbers == number))
    return np.array([row]), WholeLaunches(data, rows_between(data.writers["launch"], row, row + 1))


def _chosen_kernels(data: TraceData, request: Request, launches: list[Array]) -> list[int]:
    wanted = Options(kernels=request.kernels).wants_kernel
    there = [index for index, rows in enumerate(launches) if len(rows) or request.launch is None]
    chosen = [index for index in there if wanted(data.kernels[index])]
    if request.kernels and not chosen:
        labels = _some(repr(data.kernels[index].label) for index in there)
        raise OptionError(f"no kernel matches {', '.join(map(repr, request.kernels))}; this trace has {labels}")
    return chosen


def _with_closeups(used: WholeLaunches, kernels: list[int], request: Request) -> list[int]:
    """The kernels that have the block and the range that were asked for."""
    data = used.data
    if request.range is not None:
        if data.run.mode == "stats":
            raise OptionError('a stats trace has no single spans to sort by payload; record with mode="timeline"')
        names = list(dict.fromkeys(site.name for site in data.sites if site.kernel in kernels))
        having = {site.kernel for site in data.sites if site.name == request.range}
        kernels = [kernel for kernel in kernels if kernel in having]
        if not kernels:
            near = _some(map(repr, get_close_matches(request.range, names, n=8, cutoff=0)))
            raise OptionError(f"no range is named {request.range!r}; this trace has {near}")
    if request.block is not None:
        having = {kernel for kernel in kernels if len(launches_with(used, kernel, request.block))}
        if not having:
            traced = _some(Blocks(data, int(used.launches(kernels[0])[0])).index.tolist() if kernels else ())
            raise OptionError(f"block {request.block} was not traced; this trace has {traced}")
        kernels = [kernel for kernel in kernels if kernel in having]
    return kernels


def _some(things: Iterable[object]) -> str:
    words = list(map(str, things))
    return ", ".join(words if len(words) <= 8 else [*words[:6], "...", words[-1]]) or "none"


def _overview(used: WholeLaunches, index: int, rows: Array, one_launch: bool) -> KernelReport:
    data, kernel, launches = used.data, used.data.kernels[index], used.data.launches.take(rows)
    times, twins = times_of(data, index), uses_of(data, index)
    count, usual, total, upper_bound = (
        max(kernel.launch_count, len(rows)),
        times.median_ns,
        times.total_ns,
        times.median_is_bound,
    )
    if one_launch:
        twin = twins[int(launches["twin"][0])] if len(rows) else None
        usual = total = float(launches["duration_ns"][0]) / (1 + max(0, twin.sure_cost)) if twin else None
        count, upper_bound = 1, twin is not None and not twin.is_sure
    by_some_blocks = not len(data.durations) and (launches["traced_blocks"] < launches["blocks"]).any()
    notes = (*_tracing_notes(used, index, twins), *kernel.notes)
    return KernelReport(
        index,
        kernel.label,
        kernel.function,
        kernel.signature,
        kernel.file,
        kernel.line,
        kernel.threads,
        kernel.detail or data.run.detail,
        count,
        len(rows),
        usual,
        total,
        None if one_launch else _interval(times),
        bool(times.untimed and not one_launch or by_some_blocks),
        upper_bound,
        upper_bound or not one_launch and bool(times.bounded_share > 0.02),
        None,
        None,
        int(launches["dropped"].sum()),
        kernel.slowdown,
        median(np.array(kernel.untraced_ns)) if kernel.untraced_ns else None,
        kernel.traced,
        kernel.untraced,
        kernel.untraced_reason,
        twins,
        tuple(map(str, notes)),
        _records(notes),
        kernel.candidate,
    )


def _interval(times: LaunchTimes) -> tuple[float, float] | None:
    """Of a total whose untimed launches are taken to be like the timed ones. It is never less than those took."""
    timed = int(times.count.sum())
    if not times.untimed or timed < 2 or times.total_ns is None:
        return None
    known = float(times.ns @ times.count)
    variance = float((times.ns - known / timed) ** 2 @ times.count) / (timed - 1)
    student = 1.96 + 2.4 / (timed - 1) + 8.4 / (timed - 1) ** 3  # within 4% of the t distribution's quantile
    margin = student * (variance * times.untimed * (1 + times.untimed / timed)) ** 0.5
    return max(known, times.total_ns - margin), times.total_ns + margin


def _records(notes: Iterable[Note]) -> tuple[NoteRecord, ...]:
    return tuple(NoteRecord(**note.to_json()) for note in notes)


def _tracing_notes(used: WholeLaunches, index: int, twins: tuple[TwinUse, ...]) -> list[Note]:
    if not used.twins(index):
        return []
    cost, markers = twins[int(used.twin[index])].sure_cost, costly_markers(used, index)
    return [TracingDistorts(cost / (1 + cost))] * (cost >= 2 * COSTLY) + ([MarkersCost(*markers)] if markers else [])
