"""Which twin each launch of a function runs. Most run the light one; a few of each shape run a detailed one.

    launch of a shape:  0  1  2  3  4  5  6  7 ... 12 ... 17 ... 22 ...         then one in 60 or fewer
    a cheap twin:       D  .  .  D  .  .  .  D      D      .      .
    a costly one:       D  .  .  D  .  .  .  G      g      g      g             G and g are ever gentler

Costs become known only as the device gets to those launches, which may be long after they were queued.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from tl_trace.data.launch_times import COSTLY

_TRIALS = 0, 3, 7, 12, 17, 22, 29, 34, 41, 46  # uneven, so as not to fall in step with a program's period
_BARE_TRIALS = 1, 4, 6, 10, 15, 20
_CHEAP = 0.03
_OWN_SHAPES = 8  # after so many, a new shape's first launch is detailed only if its size is new too
_MOST_SHAPES = 4096
_LEAST_GAP = 61
_BUDGET = 0.002  # of the time, for the detailed launches of a long run
_GAP_DOUBLES = 4096  # launches


@dataclass(slots=True)
class _Shape:
    launches: int = 0
    due: int = 0  # the next launch that may be other than light


class TwinSchedule:
    LIGHT, BARE, DETAILED = range(3)  # the gentler twins follow

    def __init__(self, detailed: Sequence[object], bare: bool, dense: bool = False) -> None:
        """`detailed` may grow. `dense` makes every other launch a trial, until there are enough for a comparison."""
        self._detailed, self._bare, self._dense = detailed, bare, dense
        self.costs: dict[int, float] = {}  # by twin, as far as measured: how much it changes the time, either way
        self._shapes: dict[Hashable, _Shape] = {}
        self._sizes: set[int] = set()
        self._runs = Counter[tuple[Hashable, int]]()
        self._rare = _Shape(1, _TRIALS[1])  # stands for the shapes that come once; its trials have light neighbours

    def choose(self, key: Hashable = None, size: int = 0) -> int:
        """The twin for the next launch of a shape. `size` is the same for shapes that are roughly alike."""
        shape = self._shapes.get(key)
        if shape is None:
            shape, key = self._first(key, size)
        number = shape.launches
        shape.launches = number + 1
        if number < shape.due:
            return self.LIGHT
        twin = self._trial(key, number)
        self._runs[key, twin] += 1
        shape.due = self._next_due(number, key)
        return twin

    def is_light(self, key: Hashable, launches: int) -> bool:
        """Whether the shape's next launches may all be. After the first trials, the next one can wait."""
        shape = self._shapes.get(key)
        return shape is not None and (shape.due > _TRIALS[-1] or shape.launches + launches <= shape.due)

    def skip(self, key: Hashable, launches: int) -> None:
        self._shapes[key].launches += launches

    @property
    def settled(self) -> bool:
        """Whether more costs could change no choice."""
        return len(self._detailed) < 2 or self._best() in self.costs

    def _first(self, key: Hashable, size: int) -> tuple[_Shape, Hashable]:
        new, self._sizes = size not in self._sizes or len(self._shapes) < _OWN_SHAPES, self._sizes | {size}
        if len(self._shapes) < _MOST_SHAPES:
            self._shapes[key] = _Shape(0, 0) if new else _Shape(1, 1)
        return (self._shapes[key], key) if new and key in self._shapes else (self._rare, None)

    def _best(self) -> int:
        """The richest twin that is not known to be costly, or else the cheapest."""
        twins = range(self.DETAILED, self.DETAILED + len(self._detailed))
        cheap = [twin for twin in twins if self.costs.get(twin, 0) <= COSTLY]
        return cheap[0] if cheap else min(twins, key=self.costs.__getitem__)

    def _trial(self, key: Hashable, number: int) -> int:
        trying = self._dense or number <= _TRIALS[-1]
        if self._bare and (number % 4 == 3 if self._dense else number in _BARE_TRIALS):
            return self.BARE
        if self._bare and not trying and self._runs[key, self.BARE] < self._runs[key, self._best_or_light()]:
            return self.BARE
        if not self._detailed or (trying and (number % 2 if self._dense else number not in _TRIALS)):
            return self.LIGHT
        twins = range(self.DETAILED, self.DETAILED + len(self._detailed))
        if not (number or self._dense):  # each shape's first launch shows all that can be shown at a fair cost
            return self._best()
        for twin in twins:
            if self.costs.get(twin, 1) <= COSTLY:
                break
            # The richest twin's first launch is also the kernel's, and too cold to tell.
            if twin not in self.costs and self._runs[key, twin] < 1 + (twin == self.DETAILED) + self._dense:
                return twin
        else:  # all are costly or, as the host is ahead of the device, not measured yet
            twin = min(twins, key=lambda each: (self.costs.get(each, COSTLY), -each))
        enough = 12 if self._dense else 2 if twin not in self.costs else 4 if self.costs[twin] <= _CHEAP else 3
        return self.LIGHT if trying and self._runs[key, twin] >= enough else twin

    def _best_or_light(self) -> int:
        return self._best() if self._detailed else self.LIGHT

    def _next_due(self, number: int, key: Hashable) -> int:
        if self._dense or number < _TRIALS[-1]:
            trials = (*_TRIALS, *_BARE_TRIALS * self._bare)
            return number + 1 if self._dense else min(trial for trial in trials if trial > number)
        gap = max(_LEAST_GAP, self.costs.get(self._best_or_light(), COSTLY) / _BUDGET) * (1 + number / _GAP_DOUBLES)
        return number + int(gap) + number % 7
