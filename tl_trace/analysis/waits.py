"""Who waits for whom, and what it costs."""

from dataclasses import dataclass

from tl_trace.analysis.activities import STALLS, activity_of
from tl_trace.analysis.summary import RoleTime

UNBLOCKED_CYCLES = 100  # a wait whose barrier is already open still takes some tens of cycles to say so


@dataclass(frozen=True)
class Wait:
    """The waits of one role that go by one name. Waits for its own MMAs are work, and are not among them."""

    role: str
    name: str
    op: str
    activity: str
    buffer: str
    waits_for: tuple[str, ...]
    file: str
    line: int
    count: int
    share: float  # of the role's time
    lost_share: float  # the same, of the waits that blocked; equal to `share` in stats mode
    unblocked: int | None  # how many did not block; unknown in stats mode


def waits_of(time: RoleTime) -> list[Wait]:
    sites = time.data.sites
    stalls = [index for index in time.sites if activity_of(sites, index) in STALLS]
    return [_measure(time, group) for group in time.by_name(stalls, and_line=True)] if time.covered else []


def _measure(time: RoleTime, group: list[int]) -> Wait:
    sites, site = time.data.sites, time.data.sites[group[0]]
    cycles = lost = sum(time.cycles[index] for index in group)
    unblocked = None
    if len(time.data.spans):
        spans = time.sample.spans(group)
        passed = (spans["cycles"] <= UNBLOCKED_CYCLES) & ~spans["cut"]
        unblocked, lost = int(passed.sum()), cycles - int(spans["cycles"] @ passed)
    return Wait(
        site.role,
        site.name,
        site.op,
        activity_of(sites, group[0]),
        site.buffer,
        tuple(dict.fromkeys(role for index in group for role in sites[index].waits_for)),
        site.file,
        site.line,
        int(time.sample.totals(group)["count"].sum()),
        cycles / time.covered,
        lost / time.covered,
        unblocked,
    )
