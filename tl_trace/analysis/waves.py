"""The whole GPU during one launch: waves, SM use over time, the tail and the slowest blocks."""

from dataclasses import dataclass

import numpy as np

from tl_trace.analysis.blocks import Blocks
from tl_trace.analysis.range_times import RoleTime, median
from tl_trace.analysis.twin_costs import twins_of
from tl_trace.data.model import Array

USE_STEPS = 240
SLOWEST = 3
SLOW = 1.05  # times the median block: below this no range is blamed
STRAGGLING = 1.5
FEW = 0.05  # of the blocks: when more are slow, the work is uneven and none of them is a straggler


@dataclass(frozen=True)
class SlowBlock:
    block: int
    coordinates: tuple[int, int, int]
    sm: int
    duration_ns: float
    ratio: float  # to the median block
    role: str | None  # with `range`: where it lost most against the typical block
    range: str | None
    extra_ns: float | None


@dataclass(frozen=True)
class GridUse:
    """The figures that may be `None` need every block to be traced, or the card's size and the kernel's occupancy."""

    launch: int
    blocks: int
    traced_blocks: int
    sm_count: int
    blocks_per_sm: int | None  # how many fit
    most_on_one_sm: int  # how many were seen at once
    cluster: int  # blocks that start together
    slots: int | None  # how many blocks the card holds at once
    waves: float | None  # none where running blocks take over the others' work
    last_wave_blocks: int | None
    duration_ns: float
    block_min_ns: float
    block_median_ns: float
    block_max_ns: float
    uneven: bool  # more than a few blocks take far longer than others
    sm_use: tuple[float, ...] | None  # the part of the SMs that hold a block, in equal steps of the launch
    sm_use_mean: float | None
    tail_ns: float | None  # from the moment half of the used SMs are done for good
    tail_idle_share: float | None  # of all SMs' time: after each one's last block, and all of an unused one
    empty_slots_share: float | None  # of the launch: the room on the SMs that no block takes, at any time
    stragglers: int
    straggler_share: float  # of the launch: how much sooner it would end if they took the median time
    slowest: tuple[SlowBlock, ...]


def grid_use_of(blocks: Blocks, detailed: Blocks, role: str) -> GridUse:
    """`blocks` is an undisturbed launch. The ranges of `role` in `detailed`, one of its shape, explain a slow block."""
    data, sms, kernel = blocks.data, blocks.data.run.sm_count, blocks.data.kernels[blocks.kernel]
    count, built = int(data.launches["blocks"][blocks.launch]), twins_of(data, blocks.kernel)[blocks.twin].resources
    begin, end, usual = float(blocks.start.min()), float(blocks.end.max()), median(blocks.duration)
    length = max(end - begin, 1e-9)
    # The clocks' uncertainty can make a block seem to start just before the one that it replaces ends.
    slack = np.minimum(data.launches["uncertainty_ns"][blocks.launch], blocks.duration / 4)
    most = max(1, int(_residency(blocks, blocks.end - slack)[1].max()))
    most = min(most, built.blocks_per_sm or most) if built else most
    # Without the driver's figure, a full SM is only seen in a launch that had to queue blocks.
    fits = built.blocks_per_sm if built else most if blocks.all_traced and count > most * sms else None
    slots = _slots(blocks, sms * fits, blocks.end - slack) if fits else 0
    waves = count / slots if slots and not kernel.cancels_blocks else None
    use = tail = idle = empty = None
    if blocks.all_traced and sms:
        times, resident, change = _residency(blocks, blocks.end)
        use = _use(times - begin, change, resident, length) / sms
        last = np.full(int(blocks.sm.max()) + 1, -np.inf)
        np.maximum.at(last, blocks.sm, blocks.end)
        last = last[last > -np.inf]
        tail, idle = end - median(last), max(0.0, 1 - float((last - begin).sum()) / (sms * length))
        empty = max(0.0, 1 - float(blocks.duration.sum()) / (sms * most * length))
    slow = blocks.duration > STRAGGLING * usual
    stragglers = int(slow.sum()) if len(blocks) >= 4 and slow.sum() <= max(1, FEW * len(blocks)) else 0
    without = float(np.where(slow, blocks.start + usual, blocks.end).max()) if stragglers else end
    ordered, few = np.sort(blocks.duration), int(FEW * len(blocks))
    return GridUse(
        int(data.launches["launch"][blocks.launch]),
        count,
        count if blocks.all_traced else len(blocks),
        sms,
        fits,
        most,
        kernel.cluster,
        slots or None,
        waves,
        (count - 1) % slots + 1 if waves else None,
        end - begin,
        float(ordered[0]),
        usual,
        float(ordered[-1]),
        bool(ordered[-1 - few] > STRAGGLING * ordered[few]),
        None if use is None else tuple(use.round(4).tolist()),
        None if use is None else float(use.mean()),
        tail,
        idle,
        empty,
        stragglers,
        (end - without) / length,
        _slowest(blocks, detailed, role, usual),
    )


def _slots(blocks: Blocks, room: int, ends: Array) -> int:
    """A cluster needs room for all of its blocks within one group of SMs, and the driver does not tell their sizes.

    So where clusters had to queue, the most blocks that were seen at once is what the card holds."""
    cluster = blocks.data.kernels[blocks.kernel].cluster
    if cluster > 1 and blocks.all_traced:
        order = np.argsort(np.concatenate([ends, blocks.start]), kind="stable")
        seen = -(-int(np.cumsum(np.repeat([-1, 1], len(blocks))[order]).max()) // cluster) * cluster
        room = min(room, seen) if room * 0.75 <= seen < len(blocks) else room
    return room // cluster * cluster


def _residency(blocks: Blocks, ends: Array) -> tuple[Array, Array, Array]:
    """Each start and end of a block, by SM and time: when, how many blocks that SM then holds, and +1 or -1."""
    times, sm = np.concatenate([ends, blocks.start]), np.tile(blocks.sm, 2)
    order = np.lexsort((times, sm))  # stable, so an end comes before a start at the same moment
    change = np.repeat([-1, 1], len(blocks))[order]
    return times[order], np.cumsum(change), change


def _use(times: Array, change: Array, resident: Array, length: float) -> Array:
    """The mean number of SMs that hold a block, in each step."""
    switch = (resident > 0).astype(np.int64) - (resident - change > 0)
    order = np.argsort(times, kind="stable")
    times, busy = times[order], np.cumsum(switch[order])
    spent = np.append(0, np.cumsum(busy[:-1] * np.diff(times)))
    return np.diff(np.interp(np.linspace(0, length, USE_STEPS + 1), times, spent)) * USE_STEPS / length


def _slowest(blocks: Blocks, detailed: Blocks, role: str, usual: float) -> tuple[SlowBlock, ...]:
    if len(blocks) < 2 or not usual:
        return ()
    found = []
    for block in np.argsort(-blocks.duration, kind="stable")[: min(SLOWEST, len(blocks) // 2)].tolist():
        ns = float(blocks.duration[block])
        name, part = _culprit(detailed, role, int(blocks.index[block])) if ns >= SLOW * usual else (None, None)
        extra = None if part is None else part * (ns - float(blocks.duration[blocks.typical()]))
        where = int(blocks.index[block]), blocks.coordinates(block), int(blocks.sm[block])
        found.append(SlowBlock(*where, ns, ns / usual, None if name is None else role, name, extra))
    return tuple(found)


def _culprit(blocks: Blocks, role: str, index: int) -> tuple[str, float] | tuple[None, None]:
    """The range whose self time grew most in a block, if that is slow here too, and its part of the difference."""
    block, typical = min(int(np.searchsorted(blocks.index, index)), len(blocks) - 1), blocks.typical()
    more = float(blocks.duration[block] - blocks.duration[typical])
    if blocks.index[block] != index or not blocks.whole[[block, typical]].all():
        return None, None
    slow, usual = (_self_ns(RoleTime(blocks.narrowed(b), blocks.kernel, role)) for b in (block, typical))
    extra, name = max(((ns - usual[name], name) for name, ns in slow.items()), default=(0.0, ""))
    slow_here = more > (SLOW - 1) / 2 * blocks.duration[typical]
    return (name, min(1.0, extra / more)) if slow_here and extra > more / 4 else (None, None)


def _self_ns(time: RoleTime) -> dict[str, float]:
    sites = time.data.sites
    groups = time.by_name([site for site in time.sites if sites[site].nested])
    named = dict.fromkeys((sites[group[0]].name for group in groups), 0.0)
    for group in groups:
        named[sites[group[0]].name] += sum(map(time.self_ns, group)) / max(1, len(time.writers))
    return named
