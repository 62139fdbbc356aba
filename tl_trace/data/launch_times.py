"""A kernel's own time, from the durations of all its launches, and what each twin adds to it."""

from dataclasses import dataclass

import numpy as np

from tl_trace.data.model import Array, Columns, TraceData

COSTLY = 0.05  # a twin that changes the time by more is said to disturb it, and gives way to a gentler one
DEAREST = 1.0  # the most that automatic ranges were seen to add to a real kernel
SINGLE_LAUNCHES = 4096  # the first of a kernel, which keep a row each
AROUND = 256  # so do these on each side of a twin's first two launches, to measure its cost by
_FEW = 3  # launches of a twin, which may all have met other work than the rest
_FEWEST_STEADY = 6  # among fewer, an odd launch may as well have done other work as been held up
_SLIGHT_NS = 300  # which no twin gives way for
_LONGEST_PERIOD = 128  # launches after which a program may repeat its work
_STEADY = 0.005  # where neighbours predict each other so well, there is no period to look for
_SPREAD = 1.4826 * 1.25  # from a median miss to a standard deviation, and from that to the error of a median
_ALIKE = 0.15
_FAR = 4
_HELD_UP = 0.1
_MOST_SHAPES = 32
_MOST_COMPARED = 512  # undisturbed launches by which a period is judged


@dataclass(frozen=True)
class LaunchTimes:
    """Arrays with an entry per launch, in order. In a long run an entry stands for `count` launches of like length."""

    ns: Array  # undisturbed: as measured, or with its twin's cost taken off
    count: Array
    shape: Array  # an index into the kernel's shapes
    index: Array  # among the kernel's launches
    undisturbed: Array  # whether the kernel's timing twin ran it
    upper_bound: bool  # no launch was undisturbed, so `ns` holds an unknown cost
    untimed: int  # launches that were counted and have no entry; a trace of format 1 may have many
    bounded_share: float  # of the total: the launches whose twin's cost is unknown, and still in them
    least_ns: Array  # each launch's, if those costs are as high as they may be

    @property
    def median_ns(self) -> float | None:
        """Of the undisturbed launches, and of the others where their shape had none."""
        return self._median(self.ns)

    @property
    def median_is_bound(self) -> bool:
        """Whether it may hold over 2% of tracing's cost."""
        return self.upper_bound or (self._median(self.least_ns) or 0) < 0.98 * (self.median_ns or 0)

    def _median(self, ns: Array) -> float | None:
        used = self.undisturbed | ~np.isin(self.shape, self.shape[self.undisturbed])
        if not used.any():
            return None
        order = np.argsort(ns[used])
        ends = np.cumsum(self.count[used][order])
        return float(ns[used][order][np.searchsorted(ends, [(ends[-1] + 1) // 2, ends[-1] // 2 + 1])].mean())

    @property
    def total_ns(self) -> float | None:
        """Untimed launches count as the mean of the others."""
        timed = int(self.count.sum())
        return float(self.ns @ self.count) * (timed + self.untimed) / timed if timed else None


def times_of(data: TraceData, kernel: int) -> LaunchTimes:
    described, rows = data.kernels[kernel], data.durations_of(kernel)
    timing = described.timing_twin
    if not described.twins:
        timing = 0 if (described.detail or data.run.detail) == "markers" else None
    costs = [(twin.cost, twin.cost_error) for twin in described.twins] or [(None, None)]
    sure, taken, most = (
        np.array([each(*cost) for cost in costs])[rows["twin"]] for each in (is_sure, sure_cost, _highest_cost)
    )
    undisturbed, measured = rows["twin"] == (-1 if timing is None else timing), rows["total_ns"] / rows["count"]
    ns, alike = _without_costs(measured, taken, undisturbed)
    known = undisturbed | sure & alike
    return LaunchTimes(
        ns,
        rows["count"],
        rows["shape"],
        rows["index"],
        undisturbed,
        bool(len(rows)) and not undisturbed.any(),
        max(described.launch_count - int(rows["count"].sum()), 0),
        float((ns * rows["count"])[~known].sum() / max(ns @ rows["count"], 1)),
        np.where(known, ns, np.minimum(ns, measured / (1 + most))),
    )


def is_sure(cost: float | None, error: float | None) -> bool:
    """Whether a cost was measured well enough to be taken off, or to be given without its error."""
    return cost is not None and 2 * (error or 0) <= max(2 * COSTLY, abs(cost) / 2) * min(1 + cost, 1)


def sure_cost(cost: float | None, error: float | None) -> float:
    """All of one that is sure, and the least that any other may be."""
    return cost or 0 if is_sure(cost, error) else max((cost or 0) - 2 * (error or 0), 0)


def _highest_cost(cost: float | None, error: float | None) -> float:
    return DEAREST if cost is None else max(cost + 2 * (error or 0), 0)


def _without_costs(ns: Array, cost: Array, undisturbed: Array) -> tuple[Array, Array]:
    """Durations less their twins' costs, and whether each cost is known.

    A cost says nothing of a launch unlike those that it was measured on, such as one prefill among short steps.
    """
    others = np.r_[-np.inf, np.sort(ns[undisturbed]), np.inf]
    expected = ns / (1 + cost)
    above = np.searchsorted(others, expected)
    alike = np.minimum(others[above] - expected, expected - others[above - 1]) <= _ALIKE * expected
    between = others[above] <= ns  # an undisturbed launch that it may be a slower copy of
    usual = np.median(ns[undisturbed]) if undisturbed.any() else 0
    least_off = np.maximum(ns - np.maximum(cost, 0) * usual, np.minimum(expected, ns))
    # Far above the usual length a cost may be fixed, and no proportion. The nearest undisturbed launch tells which.
    fixed = (expected > _FAR * usual) & (others[above] - ns < expected - others[above - 1])
    expected = np.where(fixed, np.minimum(others[above], np.maximum(ns, expected)), expected)
    return np.where(alike, expected, np.where(between, others[above], least_off)), alike | between


def cost_of(
    durations: Columns, twin: int, reference: int, believable: float = np.inf
) -> tuple[float, float | None] | None:
    """How much longer a twin takes than the reference twin, as a fraction, and the standard error of that.

    Launches of one shape may do unequal work. So each is compared with the reference's launches that lie a whole
    number of the program's periods away, and the error is how well those predict each other. A cost beyond
    `believable`, either way, needs several launches to be sure.
    """
    index = durations["index"]
    second = np.sort(index[durations["twin"] == twin])[:2].max(initial=0)
    unbroken = (index < SINGLE_LAUNCHES) * (second < SINGLE_LAUNCHES) | (np.abs(index - second) <= AROUND)
    rows = durations.take(unbroken & (durations["count"] == 1) & (durations["total_ns"] > 0))
    all_own, theirs = (np.flatnonzero(rows["twin"] == each) for each in (twin, reference))
    # A twin's first launch finds its code cold, and the kernel's first its data too.
    own, theirs = (side[1:] if len(side) > 1 else side[rows["index"][side] > 0] for side in (all_own, theirs))
    shapes = np.intersect1d(rows["shape"][own], rows["shape"][theirs])[:_MOST_SHAPES]
    groups = [np.flatnonzero(rows["shape"] == shape) for shape in shapes]
    if not groups:  # no shape comes twice, as when a sequence grows, so neighbours are all there is to go by
        groups, all_own = [np.arange(len(rows))], all_own[np.isin(all_own - 1, theirs) & np.isin(all_own + 1, theirs)]
        own = all_own
    ratios, misses, lowest = list[float](), list[float](), np.inf
    for alike in groups:
        known, asked = (np.flatnonzero(np.isin(alike, side)) for side in (theirs, all_own))
        if len(known) and len(asked):
            logs = np.log(rows["total_ns"][alike])
            expected, missed = _expected(logs, known, asked)
            ratios += (logs[asked] - expected)[np.isin(alike[asked], own)].tolist()
            misses += missed.tolist()
            lowest = min(lowest, np.exp(logs[asked] - expected).min())
    if not ratios:
        return None
    ratio = float(np.exp(np.median(ratios)))
    errors = [ratio * _SPREAD * float(np.median(np.abs(misses))) / len(ratios) ** 0.5] if misses else []
    if len(ratios) <= _FEW:
        errors += [float(ratio - lowest) / 2] * bool(ratio > (1 + _HELD_UP) * lowest)  # a cold launch is only slower
        errors += [abs(ratio - 1) / 2] * (len(ratios) < _FEW and max(ratio, 1 / ratio) - 1 > believable)
    return ratio - 1, max(errors, default=None)


def distortion(cost: float, ns: float) -> float:
    """How much a cost matters to a kernel of that length. A twin that is faster than its kernel distorts it too."""
    return abs(cost) if abs(cost) * ns > _SLIGHT_NS else min(abs(cost), COSTLY)


def _expected(values: Array, known: Array, asked: Array) -> tuple[Array, Array]:
    """The values at `asked` as those at `known` predict them, and how far that misses at `known` itself."""
    padded = np.full(len(values) + 4 * _LONGEST_PERIOD, np.nan)
    padded[known + 2 * _LONGEST_PERIOD] = values[known]
    usual = np.median(values[known])

    def predicted(places: Array, period: int) -> Array:
        near = padded[places[:, None] + 2 * _LONGEST_PERIOD + period * np.array([-2, -1, 1, 2])]
        near, count = np.sort(near), np.isfinite(near).sum(axis=1)
        middle = np.take_along_axis(near, np.column_stack([(count - 1) // 2, count // 2]), axis=1).mean(axis=1)
        return np.where(count > 0, middle, usual)

    tried = known[:_MOST_COMPARED]
    off, missed = values[tried] - usual, values[tried] - predicted(tried, 1)
    if (longest := min(len(known) // 2, _LONGEST_PERIOD)) > 1 and np.abs(missed).mean() > _STEADY:
        apart = np.abs(padded[tried[:, None] + 2 * _LONGEST_PERIOD + np.arange(1, longest + 1)] - values[tried, None])
        pairs = np.isfinite(apart).sum(axis=0)
        gaps = np.where(pairs > 1, np.nansum(apart, axis=0) / np.maximum(pairs, 1), np.inf)
        period = 1 + int(np.argmax(gaps <= 1.5 * gaps.min()))  # the shortest of those that fit
        other = values[tried] - predicted(tried, period)
        if np.abs(other).mean() < 0.5 * min(np.abs(missed).mean(), np.abs(off).mean()):
            return predicted(asked, period), other
    expected = predicted(asked, 1)
    if np.median(np.abs(off)) < 2 * _STEADY:  # the work is steady, so neighbours far from it were held up by something
        nearer = np.abs(values[asked] - usual) < np.abs(values[asked] - expected)
        expected = np.where(nearer & (np.abs(expected - usual) > _HELD_UP), usual, expected)
        missed = missed[np.abs(missed) <= _HELD_UP] if len(known) >= _FEWEST_STEADY else missed
    return expected, missed if len(known) > 1 else missed[:0]
