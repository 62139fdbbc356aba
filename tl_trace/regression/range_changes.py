"""Where a kernel's time changed: each range's gain or loss, and which of them is the cause."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from tl_trace.data.model import Kind, Op
from tl_trace.regression.intervals import MIN_RANGE_LAUNCHES, Interval, difference
from tl_trace.regression.measures import RangeMeasures
from tl_trace.regression.range_parts import RangeParts

RangeStatus = Literal["slower", "faster", "waits longer", "waits less", "added", "removed", "same", "unsure"]
BARRIERS = ("mbarrier", "block", "cluster", "grid")  # waits that any work can hold up
_AHEAD = 0.25  # of a role's time in waits for room: then it runs ahead of the role that it feeds


@dataclass(frozen=True)
class RangeChange:
    """A range's part of its kernel's time on both sides, less the ranges inside it.

    `status`: "slower" or "faster" for work; "waits longer" or "waits less" for a wait; "added" or "removed";
    "same" where the interval holds zero; "unsure" where there are too few launches for an interval.
    """

    role: str
    path: tuple[str, ...]  # empty for the role's time in no range
    kind: Kind
    source: str
    status: RangeStatus
    base_ns: float
    new_ns: float
    change_ns: Interval
    follows: str = ""  # the range whose change this one only waits for
    op: Op = ""
    harmless: bool = False  # its role runs ahead on both sides, and its waits for room took up the change

    @property
    def name(self) -> str:
        return self.path[-1] if self.path else "(no range)"

    @property
    def title(self) -> str:
        return " / ".join([self.role, *(self.path or [self.name])])


_Changes = list[tuple[RangeMeasures, RangeChange]]


def range_changes(before: RangeParts, after: RangeParts, noise_floor: float, alpha: float) -> list[RangeChange]:
    """Every range, largest change first. The intervals hold together with probability 1 - `alpha`."""
    ranges = before.ranges | after.ranges
    changes: _Changes = []
    for key, range_ in ranges.items():
        was, now = before.of(range_), after.of(range_)
        change = difference(was, now, before.floor(was, noise_floor), alpha / len(ranges), MIN_RANGE_LAUNCHES)
        status: RangeStatus
        if key not in before.ranges and not before.kernel.omitted_below:
            status = "added"
        elif key not in after.ranges and not after.kernel.omitted_below:
            status = "removed"
        elif abs(change.value) <= change.margin:
            status = "same" if change.bounded else "unsure"
        elif range_.kind == "wait":
            status = "waits longer" if change.value > 0 else "waits less"
        else:
            status = "slower" if change.value > 0 else "faster"
        source = range_.source or before.ranges.get(key, range_).source
        found = RangeChange(range_.role, range_.path, range_.kind, source, status, was.mean, now.mean, change)
        changes.append((range_, replace(found, op=range_.op)))
    changes = [(range_, replace(change, harmless=_taken_up(change, changes))) for range_, change in changes]
    explained = [_explain(range_, change, changes) for range_, change in changes]
    return sorted(explained, key=lambda change: -abs(change.change_ns.value))


def cause(changes: list[RangeChange], direction: float) -> RangeChange | None:
    """The range that did most to move the kernel's time that way, of those that do not only follow another."""
    movers = [change for change in changes if _moved(change, direction) and not (change.follows or change.harmless)]
    gains = {change: _net(change, changes) * math.copysign(1, direction) for change in movers}
    return max(
        (change for change in movers if gains[change] > change.change_ns.margin), key=gains.__getitem__, default=None
    )


def _taken_up(change: RangeChange, changes: _Changes) -> bool:
    role = [other for range_, other in changes if other.role == change.role and not range_.crossing]
    room, value = [other for other in role if other.op == "space"], change.change_ns.value
    if change.kind != "range" or not room or not _moved(change, value):
        return False
    ahead = sum(each.base_ns for each in room) >= _AHEAD * sum(each.base_ns for each in role)
    ahead &= sum(each.new_ns for each in room) >= _AHEAD * sum(each.new_ns for each in role)
    return ahead and sum(each.change_ns.value for each in room) / value <= -0.5


def _net(change: RangeChange, changes: list[RangeChange]) -> float:
    """A range that came or went may only be a new name for time that other ranges, or its parent, had before.

    Time also moves between an MMA's issue and the wait for it."""
    value, one_sided = change.change_ns.value, ("added", "removed")
    if change.op == "mma" and change.source and change.status not in one_sided:
        same = (each for each in changes if (each.role, each.op, each.source) == (change.role, "mma", change.source))
        return min(value, sum(each.change_ns.value for each in same), key=lambda net: net / value)
    if change.status not in one_sided:
        return value
    role = [other for other in changes if other.role == change.role]
    if all(other.status == change.status for other in role):
        return 0.0
    traded = [other for other in role if other.status in one_sided or other.path == change.path[:-1]]
    net = sum(other.change_ns.value for other in traded)
    return min(net, value) if value > 0 else max(net, value)


def _moved(change: RangeChange, direction: float) -> bool:
    return change.status not in ("same", "unsure") and change.change_ns.value * direction > 0


def _explain(range_: RangeMeasures, change: RangeChange, changes: _Changes) -> RangeChange:
    """A range follows when ranges that can hold it up, all in one role, moved the same way by half as much or more."""
    direction = change.change_ns.value
    if not _moved(change, direction) or not (range_.kind == "wait" or _hides_waits(range_)):
        return change
    by_role: dict[str, list[RangeChange]] = {}
    for other, its in changes:
        if _moved(its, direction) and not its.harmless and _holds_up(other, range_):
            by_role.setdefault(other.role, []).append(its)
    leaders = max(by_role.values(), key=_size, default=[])
    if _size(leaders) < abs(direction) / 2:
        return change
    status = change.status
    if status in ("slower", "faster") and not range_.crossing:
        status = "waits longer" if direction > 0 else "waits less"
    return replace(change, status=status, follows=max(leaders, key=lambda leader: _size([leader])).title)


def _size(changes: list[RangeChange]) -> float:
    return sum(abs(change.change_ns.value) for change in changes)


def _hides_waits(range_: RangeMeasures) -> bool:
    """Waits without a range of their own lie in one that says so, or in the role's time outside all ranges."""
    unranged = not range_.path and not (range_.waiting and range_.waiting.mean)
    return range_.includes_waits or range_.crossing or unranged


def _holds_up(other: RangeMeasures, waiter: RangeMeasures) -> bool:
    if other.crossing:
        return False
    if waiter.crossing:
        return other.role == waiter.role and bool(other.path)
    if waiter.kind != "wait":  # of two that may hide waits, the named range leads
        plain = other.kind != "wait" and not _hides_waits(other)
        return other.role != waiter.role and (plain or (bool(other.path) and not waiter.path))
    if waiter.op == "space":  # a buffer stays in use while its reader waits for anything but the buffer's writer
        return other.role != waiter.role and other.op != "space" and other.role in (waiter.waits_for or [other.role])
    if other.kind == "wait" and (other.waits_for or other.op in BARRIERS):
        return False
    return other.role in waiter.waits_for if waiter.waits_for else waiter.op in BARRIERS
