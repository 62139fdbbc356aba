"""Measures what each twin of a kernel costs, and chooses the twins that its time and its shares rest on."""

from dataclasses import replace

import numpy as np

from tl_trace.data.launch_times import COSTLY, DEAREST, cost_of, distortion
from tl_trace.data.model import Columns, Kernel, TraceData, path_of

_MARKERS_MATTER = 0.01  # where they cost more, and that is sure, the bare twin gives the time
_UNEXPLAINED = 0.10  # of the limiting role's time, or as much as the richest twin leaves and half of this


def with_durations(data: TraceData, durations: Columns) -> TraceData:
    """`durations` are those of the launches' timers. Where all blocks were traced, their cycles are finer."""
    launches = data.launches.take(data.launches["traced_blocks"] == data.launches["blocks"])
    single = np.flatnonzero(durations["count"] == 1)
    keys = (table["kernel"].astype(np.int64) << 44 | table["index"] for table in (durations.take(single), launches))
    _, rows, finer = np.intersect1d(*keys, return_indices=True)
    ns = durations["total_ns"].copy()
    ns[single[rows]] = launches["duration_ns"][finer]
    data = replace(data, durations=durations.replace(total_ns=ns))
    sites: list[list[int]] = [[] for _ in data.kernels]
    for index, site in enumerate(data.sites):
        sites[site.kernel].append(index)
    return replace(data, kernels=tuple(_with_costs(data, index, own) for index, own in enumerate(sites)))


def _with_costs(data: TraceData, index: int, sites: list[int]) -> Kernel:
    kernel, durations = data.kernels[index], data.durations_of(index)
    if not kernel.twins:
        return kernel
    numbers = {twin.name: number for number, twin in enumerate(kernel.twins)}
    light, bare = numbers.get("light"), numbers.get("bare")
    timing = bare if light is None else light
    if light is not None and bare is not None and (markers := cost_of(durations, light, bare)):
        timing = bare if markers[0] > max(_MARKERS_MATTER, 3 * (markers[1] or 0)) else light
    twins = list(kernel.twins)
    for number in range(len(twins)) if timing is not None else ():
        believable = np.inf if number in (light, bare) else DEAREST  # markers can cost anything
        if number != timing and (cost := cost_of(durations, number, timing or 0, believable)):
            twins[number] = replace(twins[number], cost=cost[0], cost_error=cost[1])
    kernel = replace(kernel, twins=tuple(twins), timing_twin=timing)
    shares = _shares_twin(data, index, kernel, sites)
    own = twins[shares]
    return replace(kernel, shares_twin=shares, detail=own.detail, traced=own.resources, slowdown=own.cost)


def _shares_twin(data: TraceData, index: int, kernel: Kernel, sites: list[int]) -> int:
    """Of the twins that explain the time, the richest that is not costly, or else the least costly."""
    own = data.launches["kernel"] == index
    kept = np.unique(data.launches["twin"][own]).tolist()
    detailed = [number for number in kept if kernel.twins[number].name not in ("light", "bare")]
    if len(detailed) < 2:
        return (detailed or kept or [0])[0]
    unexplained = {
        twin: _unexplained(data, kernel, own & (data.launches["twin"] == twin), sites, twin) for twin in detailed
    }
    most = max(_UNEXPLAINED, min(unexplained.values()) + _UNEXPLAINED / 2)
    ns = float(np.median(data.launches["duration_ns"][own]))
    costs = {twin: kernel.twins[twin].cost for twin in detailed if unexplained[twin] <= most}
    return min(
        costs, key=lambda twin: (np.inf if (cost := costs[twin]) is None else max(distortion(cost, ns), COSTLY), twin)
    )


def _unexplained(data: TraceData, kernel: Kernel, launches: np.ndarray, sites: list[int], twin: int) -> float:
    """The part of the limiting role's time that is in no range but a loop. That role is the one that works longest."""
    writers, totals, found = data.writers.take(launches[data.writers["launch"]]), data.totals, []
    for number, role in enumerate(kernel.roles):
        life, count = (
            int(each[writers["role"] == number].sum()) for each in (writers["cycles"], writers["cycles"] >= 0)
        )
        named = waiting = 0
        for index in sites:
            site = data.sites[index]
            if (site.twin, site.role) == (twin, role) and site.nested and site.op != "loop":
                rows = slice(*np.searchsorted(totals["site"], np.array([index, index + 1], np.int32)))
                cycles = int(totals["cycles"][rows].sum())
                named += cycles * all(data.sites[outer].op == "loop" for outer in path_of(data.sites, index)[:-1])
                waiting += cycles * (site.kind == "wait" and site.op != "mma")
        feeds = role.startswith("producer")  # a gentle twin may leave its waits out
        found.append((not feeds, (life - waiting) / max(count, 1), 1 - named / max(life, 1)))
    return max(found)[2]
