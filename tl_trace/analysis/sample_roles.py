"""Turns a kernel's samples into each role's time."""

from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import numpy as np

from tl_trace.analysis.sample_occupancy import occupancy_of
from tl_trace.data.model import Array, Kernel, TraceData, path_of
from tl_trace.data.samples import Place, Reason

_BARRIER_DOUBT = 0.25  # the standard error of a shared barrier's division, as a part of what is at stake

ByReason = dict[Reason, float]


class RoleRow(NamedTuple):
    """A role's part of the samples of one place."""

    number: int  # of the place
    place: Place
    site: int
    counts: ByReason
    guessed: float  # of those samples, by how many it could be off because other roles wait there too


def rows_by_role(
    data: TraceData, kernel: int, by_place: dict[int, ByReason], writers: bool = False
) -> list[list[RoleRow]]:
    """In the order of the code. They are of a role's average warp, or of the `writers` that a twin records."""
    code = data.kernels[kernel].sampled
    if code is None or not code.warps:
        return []
    numbers = [at for at in sorted(by_place) if at >= 0 and code.places[at].roles]
    places = [(code.places[at], by_place[at]) for at in numbers]
    warps = np.array(code.warps, float)
    rows: list[list[RoleRow]] = [[] for _ in warps]
    life = occupancy_of(data, kernel, warps)
    # Warps of no role take their part of an SM's samples until they leave.
    spare, last = max((each.idle, at) for at, each in enumerate(code.places))
    crowding = 1 + spare / (warps.sum() + life.others)
    for at, (place, counts), parts in zip(numbers, places, _parts(data.kernels[kernel], places, warps), strict=True):
        for role, site in zip(place.roles, place.sites, strict=True):
            doubt = max(1 - parts[role], 0) * _is_barrier(data.kernels[kernel], place) * _BARRIER_DOUBT
            row = RoleRow(at, place, site, counts, sum(counts.values()) * doubt)
            rows[role].append(_scaled(row, float(parts[role]) * (crowding if at <= last else 1)))
    if writers:
        rows = [
            _of_writers(data.kernels[kernel], role, own, life.others / max(warps[role], 1))
            for role, own in enumerate(rows)
        ]
    return [_by_time(data, kernel, own, samples) for own, samples in zip(rows, life.samples, strict=True)]


def _of_writers(kernel: Kernel, role: int, rows: list[RoleRow], others: float) -> list[RoleRow]:
    """A writer that has more to do than the other warps, such as issuing the copies, waits that much less afterwards.

    Where no wait follows, those have left, and it shares the SM's samples only with `others` times as many.
    """
    scales, sizes = np.ones(len(rows)), [sum(row.counts.values()) for row in rows]
    loops = [_loops_around(kernel, row.place) for row in rows]
    waits = [at for at, row in enumerate(rows) if _meets_others(kernel, row) and not row.place.warps and sizes[at]]
    for at, row in enumerate(rows):
        if row.place.warps:
            own = row.place.roles.index(role)
            scales[at] = row.place.writers[own] / row.place.warps[own]
            more = (scales[at] - 1) * sizes[at]
            inside = [wait for wait in waits if loops[at] <= loops[wait]]
            later = [wait for wait in inside if wait > at] + [wait for wait in inside if wait < at and loops[at]]
            if all(each.place.warps or each.site < 0 for each in rows[at:]) and not later:
                scales[at] *= (1 / max(scales[at], 1) + others) / (1 + others)
            for wait in later:
                less = min(more, scales[wait] * sizes[wait])
                scales[wait] -= less / sizes[wait]
                more -= less
    return [_scaled(row, float(scale)) for row, scale in zip(rows, scales, strict=True)]


def _parts(kernel: Kernel, places: list[tuple[Place, ByReason]], warps: Array) -> Array:
    """Each role's part of each place's samples.

    Shared work is divided by the roles' warps. But from one shared barrier to the next all warps take the same time, so
    there each waits for what its own work leaves of that. Warps of no role wait too, and their part is nobody's.
    """
    sizes = np.array([sum(counts.values()) for _, counts in places])
    parts = np.zeros((len(places), len(warps) + 1))  # the last column is of the warps of no role
    for at, (place, _) in enumerate(places):
        parts[at, [*place.roles, -1]] = *(warps[list(place.roles)] * (place.warps or 1)), place.idle
    parts /= parts.sum(1, keepdims=True)
    barriers = [at for at, (place, _) in enumerate(places) if _is_barrier(kernel, place)]
    loops = [_loops_around(kernel, place) for place, _ in places]
    for at in barriers:
        barrier = places[at][0]
        columns = [*barrier.roles, *[-1] * bool(barrier.idle)]
        widths = np.r_[warps, barrier.idle][columns]
        before = [other for other in range(len(places)) if loops[at] <= loops[other]]  # in its innermost loop
        before = [*before[before.index(at) + 1 :] * bool(loops[at]), *before[: before.index(at)]]
        since = list(takewhile(lambda other: other not in barriers, reversed(before)))
        shared = [other for other in since if places[other][0].roles == barrier.roles]
        own, even = (sizes[rows] @ parts[np.ix_(rows, columns)] for rows in (sorted({*since} - {*shared}), shared))
        left = _filled(own / widths, widths, even.sum() + sizes[at])
        parts[np.ix_(shared, columns)] *= np.minimum(left / np.maximum(even, 1e-9), 1)
        parts[at, columns] = np.maximum(left - even, 0) / sizes[at]
    return parts


def _filled(levels: Array, widths: Array, amount: float) -> Array:
    """How much each column gets when `amount` is poured over columns that stand at these levels."""
    steps = np.r_[np.unique(levels), levels.max() + amount]
    level = np.interp(amount, np.maximum(steps[:, None] - levels, 0) @ widths, steps)
    return np.maximum(level - levels, 0) * widths


def _is_barrier(kernel: Kernel, place: Place) -> bool:
    """Whether it is one at which several roles wait."""
    site = kernel.sampled_sites[place.sites[0]] if place.sites[0] >= 0 else None
    return len(place.roles) > 1 and site is not None and site.kind == "wait" and site.op in ("block", "cluster", "grid")


def _meets_others(kernel: Kernel, row: RoleRow) -> bool:
    """Whether it is a wait whose end does not depend on when this warp came to it."""
    site = kernel.sampled_sites[row.site] if row.site >= 0 else None
    return site is not None and site.kind == "wait" and site.op not in ("mma", "cp.async", "store")


def _loops_around(kernel: Kernel, place: Place) -> set[tuple[Any, ...]]:
    """By keys that are alike in every role."""
    sites, site = kernel.sampled_sites, max(place.sites)
    return {sites[each].key[1:] for each in path_of(sites, site) if sites[each].op == "loop"} if site >= 0 else set()


def _by_time(data: TraceData, kernel: int, rows: list[RoleRow], samples: Array) -> list[RoleRow]:
    """Scales down the ranges that run while the SM holds few warps. Outermost ranges run in the order of the code."""
    sites = data.kernels[kernel].sampled_sites
    stages = [path_of(sites, row.site)[0] if row.site >= 0 else ~at for at, row in enumerate(rows)]
    sizes = dict.fromkeys(stages, 0.0)
    for stage, row in zip(stages, rows, strict=True):
        sizes[stage] += sum(row.counts.values())
    if not (whole := sum(sizes.values())):
        return rows
    reached = np.array([0, *accumulate(sizes.values())]) / whole
    fair = dict(zip(sizes, np.diff(np.interp(reached, samples, np.linspace(0, 1, len(samples)))) * whole, strict=True))
    return [_scaled(row, float(fair[stage] / (sizes[stage] or 1))) for stage, row in zip(stages, rows, strict=True)]


def _scaled(row: RoleRow, by: float) -> RoleRow:
    return row._replace(counts={reason: count * by for reason, count in row.counts.items()}, guessed=row.guessed * by)
