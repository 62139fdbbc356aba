"""How much work one launch did: the kernel's statements, times how often they ran."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tl_trace.data.formulas import evaluate
from tl_trace.data.model import Array
from tl_trace.data.work import GlobalAccess, Statement, Work

# How often all blocks together ran the range that starts at a line, by role, innermost loop's line and that line. Under
# line 0 are the loop's iterations.
Recorded = Mapping[tuple[str, int, int], float]

_MOST_POINTS = 1 << 15  # of blocks and iterations at which formulas are evaluated; more are sampled


@dataclass(frozen=True)
class _Points:
    """Blocks and iterations that come into a scope, and how many each stands for."""

    variables: list[Array]
    weight: Array

    def take(self, rows: Array, weight: Array) -> "_Points":
        return _Points([values[rows] for values in self.variables], weight)


class WorkDone:
    """What depends on data is taken from `recorded`. `role_of` gives a thread's role."""

    def __init__(self, work: Work, shape: Sequence[int], recorded: Recorded, role_of: Callable[[int], str]) -> None:
        self.work, self.role_of, self._grid = work, role_of, dict(zip("xyz", shape, strict=False))
        self.sizes = [int(evaluate(each.size, shape)) if each.size else None for each in work.tensors]
        self._once = _runs_of_scopes(work, shape)
        self._paths = {-1: list[int]()}  # each scope, and those around it
        for index, scope in enumerate(work.scopes):
            self._paths[index] = [*self._paths[scope.parent], index]
        self._scales: dict[int, float] = {}  # how often a scope that depends on data ran for each time that it was met
        for index, scope in enumerate(work.scopes):
            inside = [each for each in work.statements if index in self._paths[each.scope]] if not scope.runs else []
            if inside and index not in self._scales:
                (self._scale_condition if scope.start is None else self._scale_loop)(index, inside, recorded)
        self.rests_on_records = bool(self._scales)
        self.runs = [self._runs(each.scope) for each in work.statements]
        open_ = {
            id(each): [
                work.scopes[at] for at in self._paths[each.scope] if not work.scopes[at].runs and at not in self._scales
            ]
            for each in work.statements
        }
        self._guessed = {each for each, scopes in open_.items() if scopes}
        self._unbounded = {each for each, scopes in open_.items() if any(scope.start is not None for scope in scopes)}

    def _runs(self, scope: int) -> float:
        return self._once[scope] * math.prod(self._scales.get(at, 1) for at in self._paths[scope])

    def _scale_loop(self, index: int, inside: list[Statement], recorded: Recorded) -> None:
        """A macro may have put the loop in several places, and pipelining some of its iterations outside it."""
        line, role = self.work.scopes[index].line, self.role_of(inside[0].thread)
        if (iterations := recorded.get((role, line, 0))) is None or not line:
            return
        own = [each for each in self.work.statements if self.role_of(each.thread) == role]
        loops = {at for each in own for at in self._paths[each.scope] if self.work.scopes[at].line == line}
        peeled = {
            (each.line, each.source_scope)
            for each in own
            if each.loop_line == line and loops.isdisjoint(self._paths[each.scope])
        }
        iterations -= max((sum(self._runs(at) for other, at in peeled if other == one) for one, _ in peeled), default=0)
        unknown = [at for at in loops if not self.work.scopes[at].runs]
        iterations -= sum(self._runs(at) for at in loops if at not in unknown)
        if met := sum(map(self._runs, unknown)):
            self._scales |= dict.fromkeys(unknown, max(0.0, iterations) / met)

    def _scale_condition(self, index: int, inside: list[Statement], recorded: Recorded) -> None:
        """By a range that starts at a statement under it, which stands nowhere else."""
        for each in inside:
            key = self.role_of(each.thread), each.loop_line, each.line
            alike = (o for o in self.work.statements if (self.role_of(o.thread), o.loop_line, o.line) == key)
            if key in recorded and all(other.source_scope == index for other in alike) and self._runs(index):
                self._scales[index] = min(1.0, recorded[key] / self._runs(index))
                return

    def statements(self) -> list[tuple[Statement, float]]:
        return [(each, runs) for each, runs in zip(self.work.statements, self.runs, strict=True) if runs]

    def accesses(self) -> list[tuple[Statement, GlobalAccess, float]]:
        return [(each, access, runs) for each, runs in self.statements() for access in each.accesses]

    def total(self, amount: str) -> float:
        return sum(getattr(each, amount) * runs for each, runs in self.statements())

    def requested(self, store: bool) -> float:
        return sum(access.bytes * runs for _, access, runs in self.accesses() if access.store == store)

    def distinct(self, store: bool) -> float:
        """The bytes, each counted once: no more than a tensor has, nor than blocks with other addresses ask for."""
        asked: dict[int, float] = defaultdict(float)
        for each, access, runs in self.accesses():
            if access.store == store or access.path == "atomic":
                differing = access.axes + self._axes_of(each.scope)
                sharing = np.prod([extent for axis, extent in self._grid.items() if axis not in differing])
                asked[access.tensor] += access.bytes * runs / max(1, int(sharing))
        return sum(min(own, self.sizes[tensor] or own) for tensor, own in asked.items())

    def _axes_of(self, index: int) -> str:
        """The axes of the grid along which blocks may run a scope differently."""
        if index < 0:
            return ""
        scope = self.work.scopes[index]
        words = f"{scope.runs} {scope.start}".split()
        own = "".join(axis for at, axis in enumerate("xyz") if f"${at}" in words or not scope.runs)
        return own + self._axes_of(scope.parent)

    @property
    def blocks_alike(self) -> bool:
        """Whether all blocks do the same work: none of it depends on a block's index or on data."""
        return not self.work.hidden and not any(self._axes_of(each.scope) for each, _ in self.statements())

    def known(self, amount: str) -> bool:
        """Whether none of an amount, or of "accesses", lies in CUDA code or in a loop whose trip count is not known."""
        return all(hidden != amount for _, hidden in self.work.hidden) and not any(
            id(each) in self._unbounded and _size(each, amount) for each, _ in self.statements()
        )

    def at_most(self, amount: str) -> bool:
        """Whether a fair part of it is under conditions that are taken to hold, or at addresses that come from data."""
        parts = [(each, _size(each, amount) * runs) for each, runs in self.statements()]
        doubted = sum(part for each, part in parts if id(each) in self._guessed)
        if amount == "accesses":
            doubted += sum(access.bytes * runs for _, access, runs in self.accesses() if access.gathered)
        return bool(doubted > 0.05 * sum(part for _, part in parts))


def _size(statement: Statement, amount: str) -> float:
    return sum(access.bytes for access in statement.accesses) if amount == "accesses" else getattr(statement, amount)


def _runs_of_scopes(work: Work, shape: Sequence[int]) -> list[float]:
    """How often all blocks run each scope's body, and last the top's. One that depends on data counts as once."""
    random, blocks = np.random.default_rng(0), int(np.prod(shape[:3]))
    chosen = np.arange(blocks) if blocks <= _MOST_POINTS else random.integers(blocks, size=_MOST_POINTS)
    indices = [*np.unravel_index(chosen, shape[2::-1])][::-1] if blocks else [chosen] * 3
    scalars = [np.full(len(chosen), value) for value in shape[3:]]
    inside = {-1: _Points([*indices, *scalars], np.full(len(chosen), blocks / max(1, len(chosen))))}
    parents = {scope.parent for scope in work.scopes}
    for index, scope in enumerate(work.scopes):
        outer = inside[scope.parent]
        trips = np.broadcast_to(np.maximum(evaluate(scope.runs or "1", outer.variables), 0), outer.weight.shape)
        inside[index] = _Points(outer.variables, outer.weight * trips)
        if scope.start is not None and index in parents:
            ends = np.cumsum(trips * (outer.weight > 0))
            count = int(ends[-1]) if len(ends) else 0
            picked = np.arange(count) if count <= _MOST_POINTS else random.integers(count, size=_MOST_POINTS)
            rows = np.searchsorted(ends, picked, "right")
            points = outer.take(rows, outer.weight[rows] * count / max(1, len(picked)))
            points.variables.append(evaluate(scope.start, points.variables) + picked - (ends - trips)[rows])
            inside[index] = points
    return [float(inside[index].weight.sum()) for index in (*range(len(work.scopes)), -1)]
