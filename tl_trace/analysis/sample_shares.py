"""A kernel's hardware samples as shares of each role's time, by range and by line, with the reasons.

A share is of the time of a role's average warp. Code that several roles run can only be divided among them by
estimate, and the errors say so.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from tl_trace.analysis.sample_roles import ByReason, RoleRow, rows_by_role
from tl_trace.data.model import Site, TraceData, path_of
from tl_trace.data.samples import FEWEST_SAMPLES, REASON_WORDS, Reason

_FEWEST_FOR_A_REASON = 20
_ALIKE = 4  # SMs run in step, so samples are not independent: this many count as one

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Share:
    """Some samples, as a part of all of their role's or kernel's."""

    samples: int
    share: float
    error: float  # the standard error of `share`
    reasons: tuple[tuple[Reason, float], ...]  # as parts of these samples, largest first

    @property
    def reason(self) -> Reason | None:
        """The main one, if there are samples enough to tell."""
        return self.reasons[0][0] if self.samples >= _FEWEST_FOR_A_REASON else None

    @property
    def words(self) -> str:
        return "" if self.reason is None else REASON_WORDS[self.reason]

    def part(self, reason: Reason) -> float:
        return dict(self.reasons).get(reason, 0.0)


@dataclass(frozen=True)
class SampledRange:
    site: Site  # its `key` joins it to the twins' sites, though no twin need have it
    depth: int
    total: Share  # with the ranges and waits inside it
    own: Share  # without them
    clocked: Share  # `total` as a twin's clock would see it: in its writers, with each stall where the warp stood


@dataclass(frozen=True)
class SampledLine:
    file: str
    line: int
    total: Share


@dataclass(frozen=True)
class SampledRole:
    name: str
    warps: int
    total: Share  # of the kernel's samples; its reasons are the whole role's
    ranges: tuple[SampledRange, ...]  # as a tree: in the order of the code, each before those inside it
    outside: Share  # in no range
    lines: tuple[SampledLine, ...]  # by file and line
    in_twins: dict[int, SampledRange]  # by their index, the twins' sites, each with just the code that it times

    def range(self, key: tuple[Any, ...]) -> SampledRange | None:
        """The largest, where pipelining or a macro has put the same range in several places."""
        alike = [each for each in self.ranges if each.site.key == key]
        alike = alike or [each for each in self.in_twins.values() if each.site.key == key]  # a gentler twin's
        return max(alike, key=lambda each: each.clocked.share + each.total.share, default=None)


@dataclass(frozen=True)
class GeneratedLine:
    line: int
    text: str
    total: Share


@dataclass(frozen=True)
class SampledKernel:
    total: Share
    on_lines: float  # the part of the samples that has a line of the user's
    roles: tuple[SampledRole, ...]  # none for a kernel without a twin
    generated: tuple[GeneratedLine, ...]  # by line; shares of the kernel's samples
    instructions: tuple[tuple[str, Share], ...]  # by opcode, largest first; likewise

    def role(self, name: str) -> SampledRole | None:
        return next((each for each in self.roles if each.name == name), None)


def shares_of(data: TraceData, kernel: int) -> SampledKernel | None:
    """None for a kernel that has too few samples, or none."""
    first, last = np.searchsorted(data.samples["kernel"], np.array([kernel, kernel + 1], np.int32))
    table, described = data.samples.take(slice(first, last)), data.kernels[kernel]
    whole = int(table["count"].sum())
    if described.sampled is None or whole < FEWEST_SAMPLES:
        return None
    reasons: list[Any] = [
        reason if reason in REASON_WORDS else "other" for reason in table["reason"]
    ]  # a later release's

    def by(column: str) -> dict[Any, ByReason]:
        pairs = zip(reasons, table["count"].tolist(), strict=True)
        return _summed(zip(table[column].tolist(), ({reason: count} for reason, count in pairs), strict=True))

    places, lines, code = by("place"), by("generated_line"), described.sampled
    rows = zip(rows_by_role(data, kernel, places), rows_by_role(data, kernel, by("held_at"), writers=True), strict=True)
    roles = (_role(data, kernel, role, causes, held, whole) for role, (causes, held) in enumerate(rows))
    instructions = ((opcode, _share([counts], whole)) for opcode, counts in by("instruction").items())
    return SampledKernel(
        total=_share(places.values(), whole),
        on_lines=_share((counts for at, counts in places.items() if at >= 0 and code.places[at].line), whole).share,
        roles=tuple(role for role in roles if role is not None),
        generated=tuple(GeneratedLine(n, text, _share([lines[n]], whole)) for n, text in code.generated if n in lines),
        instructions=tuple(sorted(instructions, key=lambda each: -each[1].share)),
    )


def _role(
    data: TraceData, index: int, role: int, causes: list[RoleRow], held: list[RoleRow], of_kernel: int
) -> SampledRole | None:
    kernel = data.kernels[index]
    sites = kernel.sampled_sites
    if kernel.sampled is None or sum(sum(row.counts.values()) for row in causes) < FEWEST_SAMPLES:
        return None

    def shares(rows: list[RoleRow], keys: Callable[[RoleRow], Iterable[Any]]) -> dict[Any, Share]:
        groups, whole = defaultdict(list), sum(sum(row.counts.values()) for row in rows) or 1
        for row in rows:
            for key in keys(row):
                groups[key].append(row)
        found = {key: _share((r.counts for r in g), whole, sum(r.guessed for r in g)) for key, g in groups.items()}
        return defaultdict(lambda: _share([], whole), found)

    def ranges(
        tree: Sequence[Site], of: Iterable[int], inner: Callable[[RoleRow], list[int]]
    ) -> dict[int, SampledRange]:
        paths = {at: path_of(tree, at) for at in of}
        own = shares(causes, inner)
        total, clocked = (
            shares(rows, lambda row: [s for at in inner(row) for s in paths[at]]) for rows in (causes, held)
        )
        return {
            at: SampledRange(tree[at], len(outer), total[at], own[at], clocked[at])
            for *outer, at in sorted(paths.values())
        }

    name = kernel.roles[role]
    sampled = [at for at, site in enumerate(sites) if site.role == name]
    timed = [at for at, site in enumerate(data.sites) if (site.kernel, site.role) == (index, name) and site.nested]
    holders = _holders(data, index, timed)
    known = {data.sites[at].twin for own in holders.values() for at in own}
    timed = [at for at in timed if data.sites[at].twin in known]
    lines = shares(causes, lambda row: [(row.place.file, row.place.line)] * bool(row.place.line))
    return SampledRole(
        name=name,
        warps=kernel.sampled.warps[role],
        total=_share((row.counts for row in causes), of_kernel),
        ranges=tuple(ranges(sites, sampled, lambda row: [row.site] * (row.site >= 0)).values()),
        outside=shares(causes, lambda row: [row.site < 0])[True],
        lines=tuple(SampledLine(file, line, lines[file, line]) for file, line in sorted(lines)),
        in_twins=ranges(data.sites, timed, lambda row: holders[row.number]),
    )


def _holders(data: TraceData, index: int, timed: list[int]) -> dict[int, list[int]]:
    """For each place, the innermost of these sites that holds it, in each twin."""
    kernel, holders = data.kernels[index], defaultdict(list)
    for at in timed:
        for number in data.sites[at].places:
            holders[number].append(at)
    if not holders and kernel.sampled:  # saved without `Site.places`; its detailed twin has the sampled ranges
        whole = (at for at in timed if not (kernel.twins and kernel.twins[data.sites[at].twin].name != "detailed"))
        by_path = {keys_to(data.sites, at): at for at in whole}
        for number, place in enumerate(kernel.sampled.places):
            paths = (keys_to(kernel.sampled_sites, site) for site in place.sites if site >= 0)
            holders[number] = [by_path[path] for path in paths if path in by_path]
    return holders


def keys_to(sites: Sequence[Site], site: int) -> tuple[Any, ...]:
    return tuple(sites[each].key for each in path_of(sites, site))


def _summed(rows: Iterable[tuple[_Key, ByReason]]) -> dict[_Key, ByReason]:
    sums: dict[_Key, Any] = defaultdict(Counter)
    for key, counts in rows:
        sums[key].update(counts)
    return dict(sums)


def _share(parts: Iterable[ByReason], whole: float, guessed: float = 0) -> Share:
    counts = _summed((None, part) for part in parts).get(None, {})
    samples = sum(counts.values())
    reasons = sorted(((reason, n / samples) for reason, n in counts.items() if n), key=lambda each: -each[1])
    part = min(samples / whole, 1)
    # What one place of a role gains by a wrong guess, another loses: a part that holds them all is not in doubt.
    error = math.hypot(standard_error(part, whole), min(guessed / whole, 1 - part))
    return Share(round(samples), float(part), float(error), tuple((reason, float(n)) for reason, n in reasons))


def standard_error(part: float, samples: float) -> float:
    """Of a part of so many samples. It is never 0, not even for a part of 0 or 1."""
    independent = samples / _ALIKE
    part = (part * independent + 1) / (independent + 2)
    return math.sqrt(part * (1 - part) / (independent + 2))
