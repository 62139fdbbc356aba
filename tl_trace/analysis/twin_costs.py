"""What each twin adds to a kernel's time, and so how far its figures can be believed."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tl_trace.analysis.whole_launches import WholeLaunches
from tl_trace.data.launch_times import DEAREST, is_sure, sure_cost
from tl_trace.data.model import MOMENTS, Detail, TraceData, Twin
from tl_trace.data.user_tables import twin_names

# What a twin is taken to add where too few launches ran to measure it: the most seen on real kernels from one whose
# machine code is as good as the user's own, and from one that spills more or holds fewer blocks on an SM.
ASSUMED, ASSUMED_IF_HARMED = 0.15, DEAREST


@dataclass(frozen=True)
class TwinUse:
    name: str
    detail: Detail
    launches: int
    cost: float | None  # over the undisturbed time; 0 for the twin that gives that time
    cost_error: float | None
    given_up: tuple[str, ...]

    @property
    def is_sure(self) -> bool:
        return is_sure(self.cost, self.cost_error)

    @property
    def sure_cost(self) -> float:
        return sure_cost(self.cost, self.cost_error)

    def cost_text(self, digits: int = 1) -> str:
        """With twice its error, where it is not sure."""
        return f"{self.cost:+z.{digits}%}" if self.is_sure else f"{self.cost:+z.0%} ± {2 * (self.cost_error or 0):.0%}"


def twins_of(data: TraceData, index: int) -> tuple[Twin, ...]:
    """A kernel's twins. Format 1 has one, whose cost is known where `profile` timed a function of this kernel alone."""
    kernel = data.kernels[index]
    if kernel.twins or kernel.untraced_reason:
        return kernel.twins
    cost = kernel.slowdown if kernel.untraced_ns and data.run.target != "cpu" else None
    return (Twin(twin_names(data, index)[0], kernel.detail or data.run.detail, kernel.traced, cost=cost),)


def timing_twin(data: TraceData, index: int) -> int | None:
    kernel = data.kernels[index]
    return kernel.timing_twin if kernel.twins else 0 if twin_names(data, index) == ["light"] else None


def measured_cost(data: TraceData, index: int, twin: int) -> float | None:
    cost = twins_of(data, index)[twin].cost
    return 0.0 if cost is None and twin == timing_twin(data, index) else cost


def uses_of(data: TraceData, index: int) -> tuple[TwinUse, ...]:
    twins, rows = twins_of(data, index), data.durations_of(index)
    counts = np.bincount(rows["twin"], rows["count"], len(twins))
    return tuple(
        TwinUse(one.name, one.detail, int(counts[twin]), measured_cost(data, index, twin), one.cost_error, one.given_up)
        for twin, one in enumerate(twins)
    )


def tracing_share(data: TraceData, index: int, twin: int) -> float:
    """The most of a twin's time that may be tracing's own."""
    one, stock, cost = twins_of(data, index)[twin], data.kernels[index].untraced, measured_cost(data, index, twin)
    if cost is None:
        own = one.resources
        harmed = own and stock and (own.spill_bytes > stock.spill_bytes or own.blocks_per_sm < stock.blocks_per_sm)
        cost = ASSUMED_IF_HARMED if harmed else ASSUMED
    cost = max(0.0, cost + (one.cost_error or 0))
    return cost / (1 + cost)


def by_disturbance(used: WholeLaunches, index: int) -> list[int]:
    """The twins that have records, the least disturbed first."""
    data, twins = used.data, twins_of(used.data, index)

    def order(twin: int) -> tuple[bool, bool, float]:
        return twin != timing_twin(data, index), twins[twin].detail != "markers", tracing_share(data, index, twin)

    return sorted(used.twins(index), key=order)


def costly_markers(used: WholeLaunches, index: int) -> tuple[float, str] | None:
    """What the user's own markers add, where that is measured and worth words, and the one with most clock reads."""
    data, twins = used.data, twins_of(used.data, index)
    light = next((twin for twin, one in enumerate(twins) if one.name == "light"), None)
    if light is None or (cost := twins[light].cost or 0) < 0.01 + (twins[light].cost_error or 0):
        return None
    reads = Counter[str]()
    for role in data.kernels[index].roles:
        writers = max(1, len(used.writers(index, role, light)))
        for site in used.sites(index, role, light):
            each = 1 if data.sites[site].kind in MOMENTS else 2
            reads[data.sites[site].name] += each * int(used.totals([site])["count"].sum()) // writers
    return (cost, reads.most_common(1)[0][0]) if reads else None
