"""Where hardware samples differ, beyond their errors, from a twin's clock or from the samples of another run."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from tl_trace.analysis.range_times import RoleTime
from tl_trace.analysis.sample_shares import SampledRole, Share, keys_to, standard_error
from tl_trace.data.model import Site
from tl_trace.data.samples import REASON_WORDS, Reason

_STANDARD_ERRORS = 3
_LEAST_DISAGREEMENT = 0.05  # a writer is one warp of its role, and the compiler moves code across a range's ends
_LEAST_CHANGE = 0.15  # in the part of a range's samples that one reason has


@dataclass(frozen=True)
class Disagreement:
    """A range's share of its role's time, by each instrument."""

    site: Site
    traced: float
    sampled: float
    error: float = 0.0  # the standard error of their difference


def compared(role: SampledRole, time: RoleTime) -> list[Disagreement]:
    """Each range of a twin, with the samples of the same code, be their shares far apart or not.

    The instruments part an MMA's issue from its wait at different instructions, so those count as one.
    """
    sites, groups = time.data.sites, defaultdict[tuple[Any, ...], list[int]](list)
    for index in (index for index in time.sites if index in role.in_twins):
        *outer, own = keys_to(sites, index)
        groups[*outer, (sites[index].file, sites[index].line) if sites[index].op == "mma" else own].append(index)
    return [
        Disagreement(
            sites[group[0]],
            sum(time.share(time.cycles[index]) or 0 for index in group),
            sum(role.in_twins[index].clocked.share for index in group),
            math.hypot(*(role.in_twins[index].clocked.error for index in group)),
        )
        for group in groups.values()
    ]


def disagreements(role: SampledRole, time: RoleTime) -> list[Disagreement]:
    """Those beyond the errors, the largest first."""
    far = (
        d for d in compared(role, time) if abs(d.traced - d.sampled) > _LEAST_DISAGREEMENT + _STANDARD_ERRORS * d.error
    )
    return sorted(far, key=lambda each: -abs(each.traced - each.sampled))


@dataclass(frozen=True)
class ReasonChange:
    """A range or a role has another main reason."""

    before: Reason
    after: Reason
    part_before: float  # of its samples, that `after` had
    part_after: float

    def __str__(self) -> str:
        return (
            f"is now {REASON_WORDS[self.after]} ({self.part_after:.0%} of its samples, from {self.part_before:.0%}); "
            f"it was {REASON_WORDS[self.before]}"
        )


def reason_change(before: Share | None, after: Share | None) -> ReasonChange | None:
    """None also where a side has no samples, or too few."""
    if before is None or after is None or before.reason is None or after.reason in (None, before.reason):
        return None
    assert after.reason is not None
    old, new = before.part(after.reason), after.part(after.reason)
    moved = max(new - old, before.part(before.reason) - after.part(before.reason))
    error = math.hypot(standard_error(old, before.samples), standard_error(new, after.samples))
    if moved < _LEAST_CHANGE + _STANDARD_ERRORS * error:
        return None
    return ReasonChange(before.reason, after.reason, old, new)
