"""The page's reading of the analysis. Every figure and sentence is the terminal's; this only arranges them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tl_trace.analysis.blocks import Blocks, typical_launch
from tl_trace.analysis.kernel_analysis import Request
from tl_trace.analysis.trace_report import KernelReport, TraceReport, report_of
from tl_trace.analysis.twin_costs import by_disturbance, timing_twin
from tl_trace.analysis.whole_launches import WholeLaunches, rows_between
from tl_trace.data.formatting import counted, percent, place, printable, rate
from tl_trace.data.model import Run, TraceData
from tl_trace.page.table_rows import plots_of, source_rows, tables_of
from tl_trace.report import closeups, trace_section, verdict_section
from tl_trace.report.document import Grid, Heading, Paragraph, Part, say
from tl_trace.report.kernel_section import KernelOutline
from tl_trace.report.range_tables import tensor_unit

MOST_KERNELS = 24  # shown in full, unless another number is asked for
_WIDTH = 100  # the terminal's, for the tables that are taken from it


@dataclass(frozen=True)
class ShownLaunch:
    """A launch whose blocks' timelines are on the page. Blocks go by their index in the grid."""

    number: int
    label: str
    grid: tuple[int, int, int]
    traced_blocks: int
    first: int
    typical: int
    slowest: int
    always: tuple[int, ...]


class KernelFigures:
    """Keeps nothing of the trace's tables. The `links` are the attributes of some parts' rows or paragraphs."""

    def __init__(self, used: WholeLaunches, run: Run, report: KernelReport) -> None:
        self.report, self.outline = report, KernelOutline(report, run, _WIDTH)
        outline = self.outline
        self.analysis = analysis = outline.analysis
        self.roles = [role.name for role in analysis.roles]
        self.tables = tables_of(outline)
        self.plots = plots_of(used, report.index, analysis.roles)
        self.source = source_rows(used.data.kernels[report.index], outline)
        sampled = any(line.sampled for line in analysis.source or ())
        basis = "hardware samples" if sampled else f"self time in the {analysis.basis.twin} twin"
        self.source_basis = f"each line's share of each role's {basis}"
        stats = 'A stats trace keeps no single spans. For timelines, record with mode="timeline".'
        self.why_no_timeline = stats if run.mode == "stats" else "No span was recorded."

        self.verdict_parts = list(verdict_section.verdict(report))
        self.more_parts = [part for part in verdict_section.verdict(report, True) if part not in self.verdict_parts]
        self.note_parts = [say(note, "yellow") for note in outline.notes()]
        gpu = list(outline.gpu(analysis.gpu)) if analysis.gpu else []
        self.gpu_parts, self.slow_parts = ([p for p in gpu if isinstance(p, kind)] for kind in (Paragraph, Grid))
        self.wait_parts = list(outline.waits(analysis.waits))
        slowest = analysis.gpu.slowest if analysis.gpu else ()
        self.slow_links = [{"data-block": slow.block, "tabindex": 0} for slow in slowest]
        drawn = None if analysis.block else analysis.timeline
        self.window = drawn and (drawn.start_ns, drawn.start_ns + drawn.duration_ns)

    @property
    def main_key(self) -> tuple[Any, ...] | None:
        """The range whose plots are shown first: one that was asked for, or else the limiting role's longest."""
        rows = [row for table in self.tables for row in table.rows if row.key in self.plots and "self" in row.figures]
        lead, asked = self.analysis.verdict.role, {one.name for one in self.analysis.ranges or ()}
        return (
            max(rows, key=lambda row: (row.name in asked, row.role == lead, row.figures["self"][0] or 0)).key
            if rows
            else None
        )

    @property
    def roofline(self) -> dict[str, Any] | None:
        """Its tensor operations, or without any its other arithmetic, against the bytes that cross the DRAM."""
        peaks = self.analysis.peaks
        if peaks is None or (dram := peaks.rate("dram")) is None:
            return None
        if tensor := peaks.rate("tensor"):
            roof, unit = f"{peaks.tensor_type} tensor cores", tensor_unit(peaks.tensor_type)
            amount, peak, at_most = tensor.amount, tensor.peak_per_second, tensor.at_most
        elif peaks.flops and (arithmetic := peaks.rate("arithmetic")):
            roof, unit = "arithmetic", "FLOP"
            amount, peak = peaks.flops, arithmetic.peak_per_second and 2 * arithmetic.peak_per_second  # an FMA is two
            at_most = arithmetic.at_most
        else:
            return None
        per_second, bandwidth = amount / peaks.ns * 1e9, dram.peak_per_second
        bound = (["", "at most "], ["at least ", "roughly "])[self.report.upper_bound][bool(at_most)]
        return {
            "label": printable(self.report.label),
            "per_second": per_second,
            "per_byte": amount / dram.amount,
            "bounds": [size and amount / size for size in (peaks.most_dram_bytes, peaks.least_dram_bytes)],
            "words": bound + rate(per_second, unit),
            "tip": verdict_section.peaks(peaks, self.analysis.clock_ghz, self.report.upper_bound, False),
            "roof": peak and {"name": roof, "peak": peak, "words": f"{roof}, {rate(peak, unit)}"},
            "memory": bandwidth and {"peak": bandwidth, "words": f"memory, {rate(bandwidth, 'B')}"},
        }

    def mapped(self, data: TraceData) -> tuple[Blocks, str] | None:
        """The launch that the figures of the whole GPU are of, and its label."""
        if self.analysis.gpu is None:
            return None
        blocks = Blocks(data, _row_of(data, self.analysis.gpu.launch))
        some = f", {len(blocks):,} of {counted(self.analysis.gpu.blocks, 'block')}"
        return blocks, self._label(blocks) + some * (not blocks.all_traced)

    def launches(self, used: WholeLaunches) -> Iterator[tuple[ShownLaunch, Blocks, list[int]]]:
        """The launch of the terminal's timeline, and one of its shape by each other twin that has sites; with those."""
        data, index, analysis = used.data, self.report.index, self.analysis
        if not len(data.spans):
            return
        drawn = analysis.block or analysis.timeline  # the terminal draws none of instants alone
        table = data.launches
        rows = [_row_of(data, drawn.launch) if drawn else typical_launch(data, used.launches(index))]
        for twin in by_disturbance(used, index):
            own = used.launches(index, twin)
            for column in ("shape", "grid_x", "grid_y", "grid_z"):
                own = own[table[column][own] == table[column][rows[0]]]
            if len(own) and twin != table["twin"][rows[0]]:
                rows.append(typical_launch(data, own))
        slow = [one.block for one in analysis.gpu.slowest] if analysis.gpu else []
        for blocks in (Blocks(data, row) for row in rows):
            if sites := [site for role in self.roles for site in used.sites(index, role, blocks.twin)]:
                typical, slowest = blocks.index[[blocks.typical(), int(blocks.duration.argmax())]].tolist()
                first = drawn.block if drawn else typical
                always, number = (first, typical, slowest, *slow), int(table["launch"][blocks.launch])
                facts = number, self._label(blocks), blocks.grid, len(blocks)
                yield ShownLaunch(*facts, first, typical, slowest, always), blocks, sites

    def _label(self, blocks: Blocks) -> str:
        twin, data = self.report.twins[blocks.twin], blocks.data
        cost = "cost not measured" if twin.cost is None else twin.cost_text()
        cost = "undisturbed" if blocks.twin == timing_twin(data, blocks.kernel) else cost
        return f"launch {data.launches['launch'][blocks.launch]}, {twin.name} twin ({cost})"


def _row_of(data: TraceData, launch: int) -> int:
    return int(np.argmax(data.launches["launch"] == launch))


@dataclass
class TraceFigures:
    report: TraceReport
    kernels: list[KernelFigures]  # those that are shown in full, by time

    @property
    def title(self) -> str:
        rank, path = self.report.run.rank, self.report.path
        return ": ".join(filter(None, [f"Rank {rank}" * (rank is not None), path])) or "Trace"

    @property
    def setup(self) -> str:
        run = self.report.run
        return ", ".join(filter(None, [run.card, run.tilelang and f"TileLang {run.tilelang}"]))

    @property
    def opening_parts(self) -> list[Part]:
        """The notes of kernels that the page has no room for are listed with the run's."""
        shown = {kernel.report.index for kernel in self.kernels}
        kernels = (one if one.index in shown else replace(one, analysis=None) for one in self.report.kernels)
        trace = replace(self.report, kernels=tuple(kernels))
        return [
            *trace_section.troubles(trace),
            *trace_section.candidates(trace.candidates),
            *trace_section.notes(trace),
        ]

    @property
    def ranking(self) -> Iterator[tuple[KernelReport, str, str, str]]:
        """Each kernel with its total as it is worded, its verdict and its first step."""
        for kernel in self.report.kernels:
            verdict = kernel.analysis.verdict if kernel.analysis else None
            steps = [f"Up to {percent(step.gain)}: {step.action}." for step in (verdict.steps[:1] if verdict else ())]
            yield kernel, trace_section.total(kernel), verdict.headline if verdict else "", "".join(steps)

    @property
    def ranking_parts(self) -> list[Part]:
        left = sum(bool(kernel.traced_launches) for kernel in self.report.kernels) - len(self.kernels)
        more = say(f"Not shown in full: {counted(left, 'traced kernel')}. Ask with `--kernels` or `--top`.", "dim")
        return [*trace_section.ranking_footnotes(self.report.kernels), *[more] * (left > 0)]

    @property
    def closing_parts(self) -> list[Part]:
        """The host's timeline, and the samples of kernels that have no twin."""
        trace = self.report
        parts = list(trace_section.host(trace.host, trace.run.host_uncertainty_ns)) if trace.host else []
        for kernel in trace.kernels:
            if kernel.samples and not kernel.analysis:
                parts += [
                    Heading(kernel.label, 2, place(kernel.file, kernel.line)),
                    *closeups.generated(kernel.samples),
                ]
        return parts


def read(data: TraceData, request: Request, name: str) -> tuple[TraceFigures, WholeLaunches]:
    """A trace's figures, and the launches that they rest on."""
    report, rows = report_of(data, replace(request, source=True), name), slice(None)
    if request.launch is not None:
        row = _row_of(data, request.launch)
        rows = rows_between(data.writers["launch"], row, row + 1)
    used = WholeLaunches(data, rows)
    kernels = [KernelFigures(used, data.run, kernel) for kernel in report.kernels if kernel.analysis]
    return TraceFigures(report, kernels), used


@dataclass(frozen=True)
class Ranks:
    parts: list[Part]
    links: list[dict[str, int]]  # the attributes of its table's rows
    first: int  # the trace that the page opens with: one that stopped, or the slowest


def ranks_of(traces: Sequence[TraceFigures]) -> Ranks:
    reports = [trace.report for trace in traces]
    if len(reports) < 2:
        return Ranks([], [], 0)
    order = sorted(range(len(reports)), key=lambda number: -reports[number].total_ns)
    first = next((number for number in order if reports[number].run.stopped), order[0])
    return Ranks(list(trace_section.files(reports)), [{"data-trace": number, "tabindex": 0} for number in order], first)
