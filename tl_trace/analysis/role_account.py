"""Where a role's time goes, by whichever instrument tells it better: a twin's clock, or hardware samples."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tl_trace.analysis.activities import ARITHMETIC, STALLS, UNKNOWN, activity_of
from tl_trace.analysis.range_times import RoleTime
from tl_trace.analysis.sample_shares import SampledKernel, SampledRole, Share
from tl_trace.analysis.twin_costs import measured_cost, tracing_share, twins_of
from tl_trace.analysis.waits import Wait
from tl_trace.data.formatting import quoted
from tl_trace.data.launch_times import COSTLY
from tl_trace.data.model import Site, path_of

Instrument = Literal["twin", "samples"]
OPEN = "open wait"  # never a limit: much of it is the markers' own cost
_AHEAD = 0.15
_MOST_UNEXPLAINED = 0.1  # of a role's time, for a twin to be preferred to samples


@dataclass(frozen=True)
class Spent:
    """The self time of one site that went to one activity."""

    site: Site
    index: int | None  # in the trace's sites; `None` from samples
    name: str  # a wait for an MMA goes by the name of the MMA
    activity: str
    share: float
    in_loop: bool


@dataclass(frozen=True)
class RoleAccount:
    role: str
    who: str  # as a sentence's subject
    instrument: Instrument
    twin: str  # its name; empty for samples
    parts: tuple[Spent, ...]
    activities: dict[str, float]  # largest first; they add up to 1
    doubt: float  # the most of the time that may be tracing's own
    doubt_measured: bool
    coverage: float
    has_waits: bool  # whether waits were recorded at all

    @property
    def whose(self) -> str:
        """For "a third of ..."."""
        return f"the time of {self.who}" if self.who[-1] in ')"' else f"{self.who}'s time"

    def where(self, test: Callable[[Spent], object]) -> list[Spent]:
        return sorted(filter(test, self.parts), key=lambda part: -part.share)

    def share(self, *activities: str) -> float:
        return sum(self.activities.get(activity, 0) for activity in activities)

    def least(self, share: float) -> float:
        """What is left of a share if all of tracing's cost lies in it."""
        return max(0.0, share - self.doubt) / (1 - self.doubt)


def share_of(parts: Iterable[Spent]) -> float:
    return sum(part.share for part in parts)


def accounts_of(
    times: Sequence[RoleTime], waits: Sequence[Wait], sampled: SampledKernel | None
) -> tuple[RoleAccount, ...]:
    """Every role's, all by one instrument. The limiting role is first: the others feed it, or wait for it."""
    accounts = sorted(((_work(time), time.covered, at) for at, time in enumerate(times)), reverse=True)
    clocked = _limiting_first([_from_twin(times[at], waits) for *_, at in accounts])
    lead = clocked[0]
    poor = lead.doubt > COSTLY or lead.share(UNKNOWN, "mixed") > _MOST_UNEXPLAINED or lead.coverage < 1
    if not poor or sampled is None or not sampled.roles or times[0].used.narrowed:
        return clocked
    sites = times[0].data.kernels[times[0].kernel].sampled_sites
    found = [_from_samples(role, sites, _who(role.name, len(times))) for role in sampled.roles]
    found.sort(key=lambda one: -share_of(part for part in one.parts if _is_work(part.site, part.activity)))
    return (
        _limiting_first(found) if found[0].share(UNKNOWN) < max(lead.share(UNKNOWN), 2 * _MOST_UNEXPLAINED) else clocked
    )


def _limiting_first(by_work: list[RoleAccount]) -> tuple[RoleAccount, ...]:
    """A producer that has time to wait for room is ahead, however long it works."""
    ahead = share_of(part for part in by_work[0].parts if part.site.op == "space" and part.activity != OPEN) >= _AHEAD
    first = computing(by_work) if ahead else by_work[0]
    return first, *(one for one in by_work if one is not first)


def computing(accounts: Sequence[RoleAccount]) -> RoleAccount:
    """The role that does most of the arithmetic. Where a producer is the limit, it is another."""
    best = max(accounts, key=lambda one: one.share("mma", *ARITHMETIC))
    return best if accounts[0].role.startswith("producer") else accounts[0]


def _is_work(site: Site, activity: str) -> bool:
    only_feeds = site.op == "load" and (site.issue_only or site.includes_waits)
    return not only_feeds and activity not in (*STALLS, OPEN)


def _has_waits(time: RoleTime) -> bool:
    return twins_of(time.data, time.kernel)[time.twin].detail != "markers"


def _work(time: RoleTime) -> float:
    sites, waits_known = time.data.sites, _has_waits(time)
    cycles = time.uncovered_cycles() if waits_known else 0
    for index in time.sites:
        if sites[index].nested and _is_work(sites[index], activity_of(sites, index)):
            cycles += time.self_cycles(index) if waits_known or sites[index].op != "loop" else 0
    return cycles / max(1, len(time.writers)) / (time.coverage or 1)


def _who(role: str, roles: int) -> str:
    return (
        "a block"
        if roles == 1
        else f"the {role}"
        if role.startswith(("producer", "consumer"))
        else f"the role {quoted(role)}"
    )


def _names(sites: Sequence[Site], own: Sequence[int]) -> dict[int, str]:
    names, issued = {}, dict[int, str]()
    for index in own:
        site = sites[index]
        if site.nested and (site.kind, site.op) == ("range", "mma"):
            issued[site.parent] = issued[index] = site.name  # for the waits after it, and those inside it
        names[index] = issued.get(site.parent, site.name) if (site.kind, site.op) == ("wait", "mma") else site.name
    return names


def _in_loop(sites: Sequence[Site], index: int) -> bool:
    return any(sites[outer].op == "loop" for outer in path_of(sites, index))


def _from_twin(time: RoleTime, waits: Sequence[Wait]) -> RoleAccount:
    data, sites, names = time.data, time.data.sites, _names(time.data.sites, time.sites)
    blocked = {(w.name, w.file, w.line): w.lost_share / w.share for w in waits if w.role == time.role and w.share}
    parts = []
    for index in time.sites:
        site, share = sites[index], time.share(time.self_cycles(index))
        if site.nested and share:
            activity = activity_of(sites, index)
            lost = blocked.get((site.name, site.file, site.line), 1) if activity in STALLS else 1
            repeats = site.op == "loop" or time.used.totals([index])["count"].max() > 1
            for doing, part in ((activity, lost), (OPEN, 1 - lost)):
                parts += [Spent(site, index, names[index], doing, share * part, bool(repeats))] * (part > 0)
    return RoleAccount(
        time.role,
        _who(time.role, len(data.kernels[time.kernel].roles)),
        "twin",
        twins_of(data, time.kernel)[time.twin].name,
        tuple(parts),
        _by_activity(parts, {UNKNOWN: time.share(time.uncovered_cycles()) or 0}),
        tracing_share(data, time.kernel, time.twin),
        measured_cost(data, time.kernel, time.twin) is not None,
        time.coverage,
        _has_waits(time),
    )


def _from_samples(role: SampledRole, sites: Sequence[Site], who: str) -> RoleAccount:
    own = sorted((at for at, site in enumerate(sites) if site.role == role.name), key=lambda at: path_of(sites, at))
    sites = [replace(site, includes_waits=False) for site in sites]  # the reasons tell those apart
    names, parts = _names(sites, own), []
    for index, each in zip(own, role.ranges, strict=True):
        shares = _split(each.own, each.site, activity_of(sites, index))
        if each.site.op == "data" and (early := each.total.share - each.clocked.share) > 0:
            # These warps only stood there early, while the first of them had a job of its own.
            early = min(early, shares["load wait"])
            shares["load wait"], shares[OPEN] = shares["load wait"] - early, shares[OPEN] + early
        for activity, share in shares.items():
            parts.append(Spent(sites[index], None, names[index], activity, share, _in_loop(sites, index)))
    outside = _split(role.outside, Site(role.name, ""), UNKNOWN)
    return RoleAccount(role.name, who, "samples", "", tuple(parts), _by_activity(parts, outside), 0, True, 1, True)


def _split(samples: Share, site: Site, usual: str) -> dict[str, float]:
    """Samples tell a stall from the work around it, which a clock cannot."""
    waits = site.kind == "wait"
    by_reason = {
        "global_memory": usual if waits or usual == "store" else "load wait" if site.channel else "load",
        "tensor_cores": "mma",
        "barrier": "barrier",
        "mbarrier": usual if waits else "role wait",
    }
    rest = OPEN if usual in STALLS else "compute" if site.op in ("loop", "mixed") else usual
    if dict(samples.reasons).get("tensor_cores", 0) > 0.5:  # MMAs in a function that is written in CUDA
        rest = "mma" if rest == "compute" else rest
    shares = defaultdict[str, float](float)
    for reason, part in samples.reasons:
        shares[by_reason.get(reason, rest)] += float(samples.share * part)
    return shares


def _by_activity(parts: Sequence[Spent], outside: dict[str, float]) -> dict[str, float]:
    shares = defaultdict(float, outside)
    for part in parts:
        shares[part.activity] += part.share
    return {activity: share for activity, share in sorted(shares.items(), key=lambda item: -item[1]) if share}
