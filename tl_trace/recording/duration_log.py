"""The duration of every launch of one kernel, in bounded memory and with an exact total."""

import numpy as np

from tl_trace.data.launch_times import AROUND, SINGLE_LAUNCHES
from tl_trace.data.model import DURATIONS, Array, Columns, starts_of_runs

_BIN = 0.005  # other launches share a row if their durations are this close


class DurationLog:
    def __init__(self) -> None:
        self._rows = np.empty((0, 5), np.int64)  # index, twin, shape, count, total
        self._new: list[Array] = []
        self._pending = 0

    def add(self, index: Array, twin: Array, shape: Array, ns: Array) -> None:
        self._new.append(np.column_stack([index, twin, shape, np.ones_like(ns), ns]))
        self._pending += len(ns) + 16
        if self._pending > max(SINGLE_LAUNCHES, len(self._rows)):
            self._merge()

    def table(self, kernel: int = 0) -> Columns:
        self._merge()
        return Columns(
            DURATIONS, **dict(zip(DURATIONS.names, [np.full(len(self._rows), kernel), *self._rows.T], strict=True))
        )

    def _merge(self) -> None:
        if not self._new:
            return
        rows, self._new, self._pending = np.concatenate([self._rows, *self._new]), [], 0
        index, twin, shape, count, total = rows.T
        single = (index < SINGLE_LAUNCHES) | (index >= index.max(initial=0) - AROUND)  # a new twin may come next
        for each in np.flatnonzero(np.bincount(twin)):
            own = index[twin == each]
            for first in np.partition(own, min(len(own) - 1, 1))[:2]:
                single |= np.abs(index - first) <= AROUND
        bins = np.where(single & (count == 1), -1 - index, np.log1p(total / count) // _BIN)
        order = np.lexsort((index, bins, shape, twin))
        first = starts_of_runs(twin[order], shape[order], bins[order])
        rows = np.column_stack([rows[order[first], :3], np.add.reduceat(rows[order, 3:], first)])
        self._rows = rows[np.argsort(rows[:, 0])]
