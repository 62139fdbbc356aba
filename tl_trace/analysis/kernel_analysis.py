"""All that the report says of one kernel beyond its time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tl_trace.analysis.activities import UNKNOWN
from tl_trace.analysis.block_limit import UNEXPLAINED
from tl_trace.analysis.block_timeline import Timeline, timeline_of
from tl_trace.analysis.blocks import Blocks, grid_of, least_disturbed, of_same_shape, typical_launch
from tl_trace.analysis.bottleneck import Verdict, cpu_verdict, verdict_of
from tl_trace.analysis.compiler_facts import CompilerFacts, facts_of
from tl_trace.analysis.drill_down import OneBlock, OneRange, SourceLine, one_block, one_range, source_of
from tl_trace.analysis.evidence import Evidence
from tl_trace.analysis.overlap import Overlap, overlap_of
from tl_trace.analysis.peaks import Peaks, RangeRate, peaks_of, range_rates, work_done_in
from tl_trace.analysis.range_times import RoleTime, RoleTree
from tl_trace.analysis.role_account import RoleAccount, accounts_of, computing
from tl_trace.analysis.sample_differences import Disagreement, disagreements
from tl_trace.analysis.sample_shares import SampledKernel
from tl_trace.analysis.twin_costs import by_disturbance, measured_cost, tracing_share, twins_of
from tl_trace.analysis.waits import Wait, waits_of
from tl_trace.analysis.waves import GridUse, grid_use_of
from tl_trace.analysis.whole_launches import WholeLaunches
from tl_trace.data.launch_times import COSTLY
from tl_trace.data.model import DETAILS, Array

_OVERLAP_COST = 0.2  # of a twin's time: with more of it tracing's own, what overlaps there says little of the kernel


@dataclass(frozen=True)
class Request:
    """What the reader asked for."""

    kernels: tuple[str, ...] = ()  # globs
    top: int = 3
    launch: int | None = None
    source: bool = False
    block: int | None = None
    range: str | None = None


@dataclass(frozen=True)
class Basis:
    """What a kernel's shares, counts and durations rest on."""

    launches: int
    blocks: int
    traced_blocks: int
    whole: bool  # false: no launch is whole, so shares are of the recorded part and totals are withheld
    left_out: int  # launches of that twin with missing records
    twin: str
    cost: float | None  # of that twin; `None` where it is not measured


@dataclass(frozen=True)
class Analysis:
    basis: Basis
    grid: tuple[int, int, int]  # of the typical launch
    grids: int
    clock_ghz: float
    verdict: Verdict
    peaks: Peaks | None
    range_rates: tuple[RangeRate, ...]
    compiler: CompilerFacts | None
    roles: tuple[RoleTree, ...]
    markers: tuple[RoleTree, ...] | None  # the user's markers alone, from the light twin, where `roles` is disturbed
    disagreements: tuple[Disagreement, ...]  # between the twin and the hardware samples; the limiting role's first
    waits: tuple[Wait, ...]
    overlap: Overlap | None
    timeline: Timeline | None
    gpu: GridUse | None
    source: tuple[SourceLine, ...] | None
    block: OneBlock | None
    ranges: tuple[OneRange, ...] | None


def analysis_of(used: WholeLaunches, index: int, sampled: SampledKernel | None, request: Request) -> Analysis:
    data, kernel, rows = used.data, used.data.kernels[index], used.launches(index)
    times, waits, accounts = _accounted(used, index, None, sampled)
    blocks = judged = Blocks(data, typical_launch(data, rows))
    richest = _richest(used, blocks)
    if richest.twin != blocks.twin and _unclear(accounts[0]) > UNEXPLAINED:
        richer = _accounted(used, index, richest.twin, None)[2]
        judged, accounts = (richest, richer) if _unclear(richer[0]) < _unclear(accounts[0]) / 2 else (blocks, accounts)
    lead, worker, undisturbed = accounts[0], computing(accounts), least_disturbed(used, blocks)
    clock, compiler = float(data.launches["clock_ghz"][undisturbed.launch]), facts_of(kernel, data.run.hardware)
    gpu = overlap = done = peaks = None
    if data.run.target == "cpu":
        verdict = cpu_verdict(lead)
    else:
        gpu = grid_use_of(undisturbed, judged, lead.role)
        if richest.twin == judged.twin or tracing_share(data, index, richest.twin) <= _OVERLAP_COST:
            overlap = overlap_of(richest, worker.role, gpu.most_on_one_sm > 1)
        done = work_done_in(richest)
        peaks = peaks_of(done, richest, clock, used.narrowed) if done else None
        verdict = verdict_of(
            Evidence(data.run, kernel, judged, clock, accounts, waits, overlap, gpu, done, peaks, compiler, sampled)
        )
    waits = [replace(w, lost_share=0.0, harmless=True) if verdict.is_harmless(w.role, w.op) else w for w in waits]
    block = None
    if request.block is not None:
        around = Blocks(data, typical_launch(data, launches_with(used, index, request.block)))
        block = one_block(around, int(np.searchsorted(around.index, request.block)))
    every = data.launches.take(np.concatenate([used.launches(index, twin) for twin in used.twins(index)]))
    drawn = richest if lead.instrument == "samples" else judged
    return Analysis(
        _basis(used, index),
        grid_of(data, blocks.launch),
        len(set(zip(every["grid_x"], every["grid_y"], every["grid_z"], strict=True))),
        clock,
        verdict,
        peaks,
        range_rates(done, peaks, [part.site for one in accounts for part in one.where(bool)])
        if done and peaks and lead.has_waits
        else (),
        compiler,
        tuple(time.tree() for time in times),
        _markers_alone(used, index),
        tuple(
            one for time in sorted(times, key=lambda t: t.role != lead.role) for one in _disagreements(time, sampled)
        ),
        tuple(sorted(waits, key=lambda wait: -wait.lost_share)),
        overlap,
        timeline_of(drawn, drawn.typical(), worker.role),
        gpu,
        source_of(kernel, times, sampled) if request.source else None,
        block,
        None
        if request.range is None
        else tuple(found for time in _having(times, request.range) for found in one_range(time, request.range)),
    )


def launches_with(used: WholeLaunches, kernel: int, block: int) -> Array:
    """The launches in which a block was traced, of the twin that the shares rest on if it has any."""
    having = np.unique(used.data.writers["launch"][used.data.writers["block"] == block])
    found = (np.intersect1d(having, used.launches(kernel, twin)) for twin in (None, *used.twins(kernel)))
    return next(filter(len, found), having[:0])


def _having(times: Sequence[RoleTime], name: str) -> Sequence[RoleTime]:
    """The roles of a twin that has a range: the one that the shares rest on, or else the least disturbed."""
    used, index = times[0].used, times[0].kernel
    for twin in (times[0].twin, *by_disturbance(used, index)):
        if any(used.data.sites[site].name == name for time in times for site in used.sites(index, time.role, twin)):
            return times if twin == times[0].twin else [RoleTime(used, index, time.role, twin) for time in times]
    return ()


def _basis(used: WholeLaunches, index: int) -> Basis:
    data, twin, table = used.data, int(used.twin[index]), used.data.launches
    own = table.take(used.launches(index))
    traced = (table["kernel"] == index) & (table["twin"] == twin) & (table["traced_blocks"] > 0)
    return Basis(
        len(own),
        int(own["blocks"].sum()),
        int(own["traced_blocks"].sum()),
        bool(used.whole[index]),
        0 if used.narrowed else int(traced.sum()) - len(own),
        twins_of(data, index)[twin].name,
        measured_cost(data, index, twin),
    )


def _accounted(
    used: WholeLaunches, index: int, twin: int | None, sampled: SampledKernel | None
) -> tuple[list[RoleTime], list[Wait], tuple[RoleAccount, ...]]:
    times = [RoleTime(used, index, role, twin) for role in used.data.kernels[index].roles]
    waits = [wait for time in times for wait in waits_of(time)]
    return times, waits, accounts_of(times, waits, sampled)


def _unclear(account: RoleAccount) -> float:
    """A gentle twin may time a whole loop as one range. A richer one then serves the verdict, doubted by its cost."""
    return account.share(UNKNOWN, "mixed")


def _richest(used: WholeLaunches, blocks: Blocks) -> Blocks:
    """A launch of the same shape, by the twin with most ranges."""
    twins = twins_of(used.data, blocks.kernel)

    def order(twin: int) -> tuple[int, int, bool]:
        return DETAILS.index(twins[twin].detail), len(twins[twin].given_up), twin != blocks.twin

    return of_same_shape(used, blocks, sorted(used.twins(blocks.kernel), key=order))


def _markers_alone(used: WholeLaunches, index: int) -> tuple[RoleTree, ...] | None:
    data, shares = used.data, int(used.twin[index])
    roles = data.kernels[index].roles
    marked = (twin for twin in by_disturbance(used, index) if any(used.sites(index, role, twin) for role in roles))
    light = next(marked, shares)
    if light == shares or twins_of(data, index)[light].detail != "markers":
        return None
    if (measured_cost(data, index, shares) or 0) - (measured_cost(data, index, light) or 0) < COSTLY:
        return None
    return tuple(RoleTime(used, index, role, light).tree() for role in roles if used.sites(index, role, light))


def _disagreements(time: RoleTime, sampled: SampledKernel | None) -> tuple[Disagreement, ...]:
    role = sampled and sampled.role(time.role)
    return () if not role or time.coverage < 1 or time.used.narrowed else tuple(disagreements(role, time))
